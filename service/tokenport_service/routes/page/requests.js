// Sends API requests, and formats them as curl commands.

const TIMEOUT_SECONDS = 20;

/** `field` names the invalid request field, if there is one. */
export class RequestError extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

/** Returns a function that GETs a path, or POSTs a body to it, until `controller` is aborted. */
export function createClient(key, controller) {
  const headers = { "Content-Type": "application/json" };
  // A header value is a byte string.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;

  return async (path, body) => {
    const timeoutError = new RequestError(`The server has not answered in ${TIMEOUT_SECONDS} seconds.`);
    const timer = setTimeout(() => controller.abort(timeoutError), 1000 * TIMEOUT_SECONDS);
    const { signal } = controller;
    const request = { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) };
    const response = await fetch(path, request).catch(() => null);
    const result = await response?.json().catch(() => null);
    clearTimeout(timer);
    signal.throwIfAborted();
    if (!response) throw new RequestError("The server cannot be reached.");
    if (response.ok && result) return result;
    if (response.status === 401) {
      throw new RequestError(key ? "The server does not accept this key." : "This server needs an API key.", "key");
    }
    const message = result?.error?.message;
    if (!message) throw new RequestError(`The server or a proxy gave no result (status ${response.status}).`);
    // Each listed model was served when the list was loaded, so Try again reloads the list.
    if (response.status === 404) throw new RequestError("The server no longer has this model.");
    throw new RequestError(message, message.match(/^(\w+): /)?.[1]);
  };
}

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const escapeForJson = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** The body is ASCII, which no clipboard alters. It is piped, since an argument's length is limited. */
export function buildCurlCommand(path, body, hasKey) {
  const command = [`curl ${quoteForShell(new URL(path, location.href).href)}`];
  if (hasKey) command.push('-H "Authorization: Bearer $TOKENPORT_API_KEY"');
  command.push("-H 'Content-Type: application/json' --data-binary @- <<'END'");
  return `${command.join(" \\\n  ")}\n${JSON.stringify(body).replace(/[^ -~]/g, escapeForJson)}\nEND\n`;
}
