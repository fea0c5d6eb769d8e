// Renders tokens and text as DOM elements. User input enters the document only as text nodes.

export const TOKEN_BATCH_SIZE = 3000;
const HUE_COUNT = 4;
const FLAGS_BY_CLASS = { special: "isSpecial", unknown: "isUnknown", shared: "isShared", image: "isImage" };
const MIN_TOKEN_WIDTH_PX = 3;
const WHITESPACE_SYMBOLS = { "\n": "↵", "\t": "→" };

export const formatNumber = (number) => number.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatList = (items) => items.filter(Boolean).join(" · ");
export const formatRange = (start, end) => `${formatNumber(start)}–${formatNumber(end)}`;

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** The style sheet draws `symbol` before `text`, so that it is not copied with the text. */
function renderSymbol(symbol, text) {
  const span = createElement("span", {}, text);
  span.dataset.mark = symbol;
  return span;
}

/** Renders `text` with a symbol for each line feed and tab. */
export function renderText(text) {
  const fragment = new DocumentFragment();
  for (const run of text.split(/([\n\t])/)) {
    fragment.append(Object.hasOwn(WHITESPACE_SYMBOLS, run) ? renderSymbol(WHITESPACE_SYMBOLS[run], run) : run);
  }
  return fragment;
}

/** An isolated token does not take part in the bidirectional ordering of its neighbours. */
function renderToken(token, isIsolated, ...content) {
  const origin = token.isTemplate ? "added by the model" : `characters ${formatRange(...token.span)}`;
  const details = [`id ${token.id}`, JSON.stringify(token.string), token.isUnknown && "unknown", origin];
  const span = createElement("span", { title: formatList(details), tabIndex: -1 }, ...content);
  const classes = Object.keys(FLAGS_BY_CLASS).filter((name) => token[FLAGS_BY_CLASS[name]]);
  span.classList.add("token", `hue${token.index % HUE_COUNT}`, ...classes);
  span.classList.toggle("isolated", isIsolated);
  return span;
}

/** Yields the nodes of each token, showing `getLabel(token)`. */
export function* renderLabels(tokens, getLabel) {
  for (const token of tokens) yield [renderToken(token, true, renderText(getLabel(token))), " "];
}

/** Gives a visible width to the tokens in `container` that have none. Only layout finds them all. */
export function markZeroWidthTokens(container) {
  const tokens = [...container.querySelectorAll(".token")].filter((token) => token.offsetWidth < MIN_TOKEN_WIDTH_PX);
  for (const token of tokens) token.classList.add("zero-width");
}

/** Yields the nodes of each token, so that each of `characters.slice(from, to)` appears once. */
export function* renderHighlights(tokens, characters, from, to) {
  const graphemes = new Intl.Segmenter().segment(characters.slice(from, to).join(""))[Symbol.iterator]();
  // Reads whole graphemes: fonts have no glyph for a part of one, such as the end of a keycap emoji.
  function readUntil(end) {
    const start = from;
    while (from < Math.min(end, to)) from += [...graphemes.next().value.segment].length;
    return characters.slice(start, from).join("");
  }
  const lastIndex = tokens.findLastIndex((token) => !token.isTemplate);
  for (const [index, token] of tokens.entries()) {
    const nodes = [];
    if (token.isTemplate) {
      nodes.push(renderToken(token, true, token.string));
    } else {
      const [start, end] = token.span;
      nodes.push(renderText(readUntil(start)));
      // If tokens share a character, the last shows it: the others are a prefix or its first bytes.
      const nextStart = index < lastIndex ? tokens[index + 1].span[0] : to;
      const text = readUntil(Math.min(end, nextStart));
      const content = !text && token.string === "▁" ? renderSymbol("▁", text) : renderText(text);
      nodes.push(renderToken(token, token.isSpecial, content));
    }
    if (index === Math.max(lastIndex, 0)) nodes.push(renderText(readUntil(to)));
    yield nodes;
  }
  yield [renderText(readUntil(to))];
}

/** A box with the first `initialCount` of the `count` tokens that `nodeLists` yields, and a button for more. */
export function renderTokenBox(nodeLists, count, initialCount = TOKEN_BATCH_SIZE) {
  const button = createElement("button", { type: "button" });
  const box = createElement("div", { className: "box" }, button);
  function appendBatch(size) {
    const readNext = () => nodeLists.next().value;
    const nodes = (count > size ? Array.from({ length: size }, readNext) : [...nodeLists]).flat();
    for (const node of nodes) button.before(node);
    count -= size;
    if (count > 0) button.textContent = `Show more (${formatCount(count, "token")} left)`;
    else button.remove();
    return nodes.find((node) => node.classList?.contains("token"));
  }
  button.addEventListener("click", () => {
    appendBatch(TOKEN_BATCH_SIZE).focus();
    markZeroWidthTokens(box);
  });
  // A box has one tab stop. The arrow keys move between its tokens.
  appendBatch(initialCount)?.setAttribute("tabindex", 0);
  return box;
}
