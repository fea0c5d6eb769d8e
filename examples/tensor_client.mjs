// Asks Tokenport for tensors, and reads the response without copying it.
//
// tokenport serve
// node examples/tensor_client.mjs "Hello, world!" "Hi"

import { parseArgs } from "node:util";

const ARRAY_TYPES = { I32: Int32Array, I64: BigInt64Array, BOOL: Uint8Array };

/** Returns `{ shape, data }` for each tensor of a safetensors response. `data` is a view of `buffer`. */
export function readTensors(buffer) {
  const headerLength = Number(new DataView(buffer).getBigUint64(0, true));
  const { __metadata__, ...header } = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 8, headerLength)));
  const tensors = {};
  for (const [name, { dtype, shape, data_offsets: [start, end] }] of Object.entries(header)) {
    // A typed array needs an aligned offset, which the server guarantees.
    const ArrayType = ARRAY_TYPES[dtype];
    const data = new ArrayType(buffer, 8 + headerLength + start, (end - start) / ArrayType.BYTES_PER_ELEMENT);
    tensors[name] = { shape, data };
  }
  return tensors;
}

export async function encode(url, request) {
  const response = await fetch(`${url}/v1/encode`, {
    method: "POST",
    headers: { "Content-Type": "application/json", Accept: "application/x-safetensors" },
    body: JSON.stringify(request),
  });
  if (!response.ok) throw new Error(`${response.status}: ${(await response.json()).error.message}`);
  return readTensors(await response.arrayBuffer());
}

if (import.meta.main) {
  const options = { url: { type: "string", default: "http://127.0.0.1:8000" }, model: { type: "string" } };
  const { values, positionals: texts } = parseArgs({ options, allowPositionals: true });
  try {
    // Without padding, `input_ids` is flat and `row_offsets` delimits its rows.
    const { input_ids, row_offsets } = await encode(values.url, { model: values.model, texts, padding: false });
    for (const index of texts.keys()) {
      const [start, end] = Array.from(row_offsets.data.subarray(index, index + 2), Number);
      console.log(input_ids.data.subarray(start, end).join(" "));
    }
  } catch (error) {
    console.error(error.cause?.message ?? error.message);
    process.exitCode = 1;
  }
}
