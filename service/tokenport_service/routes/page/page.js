// The form, and the states of the result: loading, loaded, field error or request error.

import { formatList, formatNumber, markZeroWidthTokens } from "./rendering.js";
import { buildCurlCommand, createClient, RequestError } from "./requests.js";
import { VIEWS } from "./views.js";

const DEBOUNCE_MS = 100;
const PROGRESS_DELAY_MS = 300;
const FIELD_IDS = { key: "key", model: "model", max_length: "length", stride: "stride", messages: "messages" };
const DEFAULT_MESSAGES = [
  { role: "system", content: "Answer in one sentence." },
  { role: "user", content: "When does the ferry leave?" },
];

const getElement = (id) => document.getElementById(id);
const form = getElement("form");
const savedState = history.state;
let cards, result, debounceTimer;
let firstIndex = 0;
let activeController = new AbortController();

// The form

function addMessage({ role, content }) {
  const row = getElement("message").content.firstElementChild.cloneNode(true);
  const [roles, text, remove, picker, detach] = row.children;
  [roles.value, text.value] = [role, content];
  remove.addEventListener("click", () => {
    row.remove();
    getElement("add").focus();
    refreshResult();
  });
  async function readImages() { // Only their sizes are sent, since the ids depend on nothing else.
    const images = await Promise.all([...picker.files].map((file) => createImageBitmap(file).catch(() => ({}))));
    row.images = images.map(({ width, height }) => ({ type: "image", width, height }));
    refreshResult();
  }
  picker.addEventListener("change", readImages);
  detach.addEventListener("click", () => {
    picker.value = "";
    readImages();
  });
  getElement("messages").append(row);
  return text;
}

const readMessage = ({ children: [roles, text], images }) => ({ role: roles.value, content: text.value, images });
const readMessages = () => Array.from(getElement("messages").children, readMessage);

/** For Back and Reload. The API key input has no `name`, so it is not saved. */
function saveState() {
  const fields = Object.fromEntries(new FormData(form)); // It lacks `model` until the list is loaded.
  history.replaceState({ model: savedState?.model, ...fields, messages: readMessages() }, "");
}

function restoreState(fields) {
  for (const name of ["view", "text", "length", "stride", "show"]) form.elements.namedItem(name).value = fields[name];
  getElement("specials").checked = "specials" in fields;
}

function updateFormLayout(view, card) {
  for (const control of form.querySelectorAll("[data-views]")) control.hidden = !control.dataset.views.includes(view);
  getElement("length-name").textContent = view === "chunks" ? "Chunk length" : "Window length";
  getElement("length").placeholder = (view === "chunks" && card?.max_length) || "none";
}

function readNumber(field) {
  const input = getElement(FIELD_IDS[field]);
  if (!input.validity.valid) throw new RequestError(`Enter a whole number, ${input.min} or more.`, field);
  return Number(input.value);
}

function buildTemplateHint() {
  const chatCard = cards.find((card) => card.has_chat_template);
  if (chatCard) return `This model has no chat template. Choose one that has, such as ${chatCard.id}.`;
  return "No model here has a chat template. Choose Tokens or Chunks, or start the server with --chat-template.";
}

function readForm(view, card) {
  if (view === "conversation") {
    if (!card.has_chat_template) throw new RequestError(buildTemplateHint(), "model");
    const messages = readMessages();
    if (!messages.length) throw new RequestError("Add a message to see its tokens.", "messages");
    const hasInvalidFile = messages.some(({ images }) => images?.some(({ width }) => !width));
    if (hasInvalidFile) throw new RequestError("An attached file is not an image. Detach it.", "messages");
    return { model: card.id, messages };
  }
  const [max_length, stride] = [readNumber("max_length") || undefined, readNumber("stride")];
  const lacksLength = view === "tokens" && stride && !max_length;
  if (lacksLength) throw new RequestError("An overlap needs a window length.", "max_length");
  const [texts, add_special_tokens] = [getElement("text").value, getElement("specials").checked];
  return { model: card.id, texts, add_special_tokens, max_length, stride };
}

// The result

/** `tokenCounts` has the number of tokens to show in each section; the default is one batch. */
function showPage(from, tokenCounts = []) {
  const { count = 0, pageSize = 1, render } = result ?? {};
  firstIndex = Math.max(Math.min(from, count - 1), 0);
  const indexes = Array.from({ length: Math.min(pageSize, count - firstIndex) }, (_, offset) => firstIndex + offset);
  const mode = getElement("show").value;
  const sections = indexes.flatMap((index, offset) => render(index, { mode, initialCount: tokenCounts[offset] }));
  getElement("parts").replaceChildren(...sections);
  markZeroWidthTokens(getElement("parts"));
  getElement("parts").scrollTop = 0;
  getElement("pager").hidden = count <= pageSize && !firstIndex;
  getElement("total").textContent = `to ${formatNumber(firstIndex + indexes.length)} of ${formatNumber(count)}`;
  // With `disabled`, a button would lose the focus.
  getElement("previous").ariaDisabled = !firstIndex;
  getElement("next").ariaDisabled = firstIndex + pageSize >= count;
  Object.assign(getElement("first"), { value: firstIndex + 1, max: count });
  const hasTokens = getElement("parts").querySelector(".token");
  getElement("detail").textContent = hasTokens ? "Pick a token to see its id. The arrow keys move on." : "";
}

function changeDisplayMode() {
  const boxes = [...getElement("parts").querySelectorAll(".box")];
  showPage(firstIndex, boxes.map((box) => box.querySelectorAll(".token").length));
}

function changePage({ target }, direction) {
  if (target.ariaDisabled !== "true") showPage(firstIndex + direction * result.pageSize);
}

/** Shows a field's error below that field, and any other error in place of the result. */
function showError(error) {
  const field = getElement(FIELD_IDS[error?.field]);
  const previousField = form.querySelector("[aria-invalid]");
  for (const name of ["aria-invalid", "aria-describedby"]) previousField?.removeAttribute(name);
  getElement("problem").hidden = !field;
  getElement("failure").hidden = !error || Boolean(field);
  getElement("reason").textContent = error?.message;
  if (!field) return;
  if (error.field === "key") getElement("key-field").hidden = false;
  field.setAttribute("aria-invalid", true);
  field.setAttribute("aria-describedby", "problem");
  field.closest("form > *").after(getElement("problem"));
  getElement("problem").textContent = error.message.replaceAll("max_length", "length").replaceAll("stride", "overlap");
}

async function loadResult(sendRequest) {
  const view = form.elements.view.value;
  updateFormLayout(view);
  if (!cards) {
    cards = (await sendRequest("v1/models")).data;
    const selectedId = getElement("model").value || savedState?.model;
    getElement("model").replaceChildren(...cards.map(({ id }) => new Option(id, id, false, id === selectedId)));
  }
  const card = cards[getElement("model").selectedIndex];
  updateFormLayout(view, card);
  getElement("curl").textContent = "";
  const request = VIEWS[view].buildRequest(readForm(view, card));
  getElement("curl").textContent = buildCurlCommand(VIEWS[view].path, request, Boolean(getElement("key").value));
  getElement("copy").textContent = "Copy";
  return VIEWS[view].loadResult(sendRequest, request, card);
}

function invalidateResult() {
  clearTimeout(debounceTimer);
  activeController.abort();
  activeController = new AbortController();
  getElement("result").ariaBusy = true;
}

async function refreshResult() {
  invalidateResult();
  saveState();
  const controller = activeController;
  const showProgress = () => controller === activeController && (getElement("counts").textContent = "Working…");
  const progressTimer = setTimeout(showProgress, PROGRESS_DELAY_MS);
  let loaded, error;
  try {
    loaded = await loadResult(createClient(getElement("key").value.trim(), controller));
  } catch (thrown) {
    error = thrown;
  }
  clearTimeout(progressTimer);
  if (controller !== activeController) return;
  result = loaded;
  if (error) cards = undefined; // The server may have restarted with other models.
  getElement("counts").textContent = formatList(result?.summary ?? []);
  getElement("request").hidden = !getElement("curl").textContent;
  showPage(0);
  showError(error);
  getElement("result").ariaBusy = false;
}

function moveFocus(event) {
  const tokens = [...getElement("parts").querySelectorAll(".token")];
  const index = tokens.indexOf(event.target);
  const nextIndex = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: tokens.length - 1 }[event.key];
  if (index < 0 || nextIndex === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  tokens[nextIndex]?.focus();
}

function showTokenDetail({ target }) {
  getElement("detail").textContent = target.title;
  // Browsers do not scroll to a focused element that is in the viewport but behind the detail line.
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest" });
}

function copyCommand() {
  // `navigator.clipboard` is missing on plain HTTP, which is how most such servers are reached.
  getSelection().selectAllChildren(getElement("curl"));
  if (document.execCommand("copy")) getElement("copy").textContent = "Copied";
}

form.addEventListener("input", ({ target }) => {
  if (target === getElement("show")) return changeDisplayMode();
  invalidateResult();
  debounceTimer = setTimeout(refreshResult, DEBOUNCE_MS);
});
form.addEventListener("change", saveState);
form.addEventListener("submit", (event) => event.preventDefault());
getElement("add").addEventListener("click", () => {
  addMessage({ role: readMessages().at(-1)?.role === "user" ? "assistant" : "user", content: "" }).focus();
  refreshResult();
});
getElement("retry").addEventListener("click", refreshResult);
getElement("previous").addEventListener("click", (event) => changePage(event, -1));
getElement("next").addEventListener("click", (event) => changePage(event, 1));
getElement("first").addEventListener("change", ({ target }) => showPage(Math.floor(target.value) - 1));
getElement("parts").addEventListener("click", ({ target }) => target.closest(".token")?.focus());
getElement("parts").addEventListener("focusin", showTokenDetail);
getElement("parts").addEventListener("keydown", moveFocus);
getElement("copy").addEventListener("click", copyCommand);

if (savedState) restoreState(savedState);
(savedState?.messages ?? DEFAULT_MESSAGES).forEach(addMessage);
refreshResult();
