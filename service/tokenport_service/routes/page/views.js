// The request of each view, and the rendering of its response.
//
// A view has a `path`, and `buildRequest` returns the body that a program would send there.
// `loadResult` returns a `summary` for the headline, the `count` of sections (windows or chunks),
// the `pageSize` in sections, and `render(index, display)`, which returns one section's elements.
// `display` has the `mode`, and optionally the `initialCount` of tokens to show.

import {
  createElement, formatCount, formatList, formatRange, renderHighlights, renderLabels, renderText,
  renderTokenBox, TOKEN_BATCH_SIZE,
} from "./rendering.js";

const TOKEN_OUTPUTS = { return_tokens: true, return_offsets_mapping: true, return_special_tokens_mask: true };
const LABELS = { strings: (token) => token.string, ids: (token) => String(token.id) };
const MAX_PAGE_SIZE = 20;

const getPageSize = (length) => Math.min(Math.ceil(TOKEN_BATCH_SIZE / length), MAX_PAGE_SIZE);

function renderHeading(name, count, start, end, note) {
  const items = [name, formatCount(count, "token"), `characters ${formatRange(start, end)}`, note];
  return createElement("h2", {}, formatList(items));
}

function readTokens(response, card, characters) {
  const unknown = [card.special_tokens.unk_token, "[UNK]", "<unk>"];
  const specialIds = new Set(Object.values(card.special_token_ids));
  return response.input_ids[0].map((id, index) => {
    const string = response.tokens[0][index];
    const span = response.offset_mapping[0][index];
    const isTemplate = Boolean(response.special_tokens_mask[0][index]) || response.word_ids?.[0][index] < 0;
    // GPT-2's unknown token is also its end of text, which may occur literally in the input.
    const isLiteral = () => characters.slice(...span).join("").trim() === string;
    const isUnknown = !isTemplate && unknown.includes(string) && !isLiteral();
    const isSpecial = isTemplate || (specialIds.has(id) && !isUnknown);
    return { id, index, string, span, isTemplate, isUnknown, isSpecial };
  });
}

function renderTokens(tokens, { mode, initialCount }, characters, from, to) {
  const nodeLists =
    mode === "text" ? renderHighlights(tokens, characters, from, to) : renderLabels(tokens, LABELS[mode]);
  return renderTokenBox(nodeLists, tokens.length, initialCount);
}

function buildSingleResult(tokens, characters) {
  const unknown = tokens.filter((token) => token.isUnknown).length;
  const summary = [formatCount(tokens.length, "token"), formatCount(characters.length, "character")];
  if (unknown) summary.push(formatCount(unknown, "unknown token"));
  const render = (_, display) => [renderTokens(tokens, display, characters, 0, characters.length)];
  return { summary, count: 1, pageSize: 1, render };
}

/** Slices windows from the full text's tokens: with a large overlap, a response with all would be huge. */
function buildWindowResult(tokens, characters, count, { max_length, stride }, fromEnd) {
  const textTokens = tokens.filter((token) => !token.isTemplate);
  const before = tokens.slice(0, textTokens[0]?.index);
  const after = tokens.slice(before.length + textTokens.length);
  const capacity = max_length - before.length - after.length;

  function render(index, display) {
    const skippedCount = index * (capacity - stride);
    const length = Math.min(capacity, textTokens.length - skippedCount);
    const start = fromEnd ? textTokens.length - skippedCount - length : skippedCount;
    const shared = index ? stride : 0;
    const markShared = (token, offset) => ({ ...token, isShared: (fromEnd ? length - 1 - offset : offset) < shared });
    const windowTokens = textTokens.slice(start, start + length).map(markShared);
    const from = start ? windowTokens[0].span[0] : 0;
    const next = textTokens[start + length];
    const to = next ? Math.min(windowTokens.at(-1).span[1], next.span[0]) : characters.length;
    const row = [...before, ...windowTokens, ...after];
    const note = shared && `overlap of ${shared} underlined`;
    const heading = renderHeading(`Window ${index + 1}`, row.length, from, to, note);
    return [heading, renderTokens(row, display, characters, from, to)];
  }
  const summary = [...buildSingleResult(tokens, characters).summary, formatCount(count, "window")];
  return { summary, count, pageSize: getPageSize(max_length), render };
}

const tokens = {
  path: "v1/encode",
  buildRequest: ({ stride, ...fields }) =>
    ({ ...fields, ...(fields.max_length && { stride, return_overflowing_tokens: true }), return_tokens: true }),
  async loadResult(sendRequest, request, card) {
    const { model, texts, add_special_tokens } = request;
    const [response, counts] = await Promise.all([
      sendRequest(this.path, { model, texts, add_special_tokens, return_word_ids: true, ...TOKEN_OUTPUTS }),
      request.max_length && sendRequest("v1/count", request),
    ]);
    const characters = [...texts];
    const allTokens = readTokens(response, card, characters);
    if (!counts) return buildSingleResult(allTokens, characters);
    return buildWindowResult(allTokens, characters, counts.windows[0], request, card.truncation_side === "left");
  },
};

const chunks = {
  path: "v1/chunk",
  buildRequest: (fields) => ({ ...fields, texts: [fields.texts] }),
  async loadResult(sendRequest, request, card) {
    const [textChunks] = (await sendRequest(this.path, request)).chunks;
    function render(index) {
      const { text, start, end, count } = textChunks[index];
      const characters = [...text];
      const shared = characters.splice(0, index && textChunks[index - 1].end - start).join("");
      const overlap = createElement("span", { className: "shared" }, renderText(shared));
      const heading = renderHeading(`Chunk ${index + 1}`, count, start, end, shared && "overlap underlined");
      return [heading, createElement("div", { className: "box" }, overlap, renderText(characters.join("")))];
    }
    const length = request.max_length ?? card.max_length;
    const summary = [`${formatCount(textChunks.length, "chunk")} of at most ${formatCount(length, "token")}`];
    return { summary, count: textChunks.length, pageSize: getPageSize(length), render };
  },
};

const buildMessage = ({ role, content, images }) =>
  ({ role, content: images?.length ? [...images, { type: "text", text: content }] : content });

const conversation = {
  path: "v1/encode",
  buildRequest: ({ model, messages }) => ({ model, messages: messages.map(buildMessage), return_tokens: true }),
  async loadResult(sendRequest, request, card) {
    const response = await sendRequest(this.path, { ...request, ...TOKEN_OUTPUTS, return_prompts: true });
    const characters = [...response.prompts[0]];
    const allTokens = readTokens(response, card, characters);
    const result = buildSingleResult(allTokens, characters);
    for (const [, start, count] of response.image_spans ?? []) {
      for (const token of allTokens.slice(start, start + count)) token.isImage = true;
      result.summary.push(`image at tokens ${formatRange(start, start + count)}`);
    }
    return result;
  },
};

export const VIEWS = { tokens, chunks, conversation };
