// The page's controls. Settings are kept by the browser; the conversation and the key, by the tab.
import { KeyError, describeModel, streamReply } from "./api.js";
import { TurnView } from "./turn.js";

/** @param {string} id @returns {any} */
const byId = (id) => document.getElementById(id);
const prompt = byId("prompt");
const scroller = byId("scroller");

/** @type {TurnView[]} */
let views = [];
/** @type {{controller: AbortController, done: Promise<void>} | null} */
let running = null;

/**
 * A browser may refuse storage, or have it full. The page then only forgets more.
 * @param {"localStorage" | "sessionStorage"} place
 * @param {string} name
 */
function stored(place, name) {
  /** @param {(storage: Storage) => any} use */
  const attempt = (use) => {
    try {
      return use(window[place]);
    } catch {
      return null;
    }
  };
  return {
    read: () => attempt((storage) => JSON.parse(storage.getItem(`rorqual.${name}`))),
    write: (/** @type {unknown} */ value) => attempt((storage) => storage.setItem(`rorqual.${name}`, JSON.stringify(value))),
  };
}

const storedTurns = stored("sessionStorage", "turns");
const saveTurns = () => storedTurns.write(views.map((view) => view.turn));

/** @param {Error | null} error */
function showError(error) {
  if (error instanceof KeyError) {
    byId("wrong-key").hidden = !byId("key").value;
    byId("unlock").showModal();
    byId("key").select();
  }
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
}

/** @param {string} text */
function setPrompt(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

/** Keeps the end in view, unless the reader has scrolled away from it. @param {() => void} change */
function following(change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** @param {import("./turn.js").Turn} turn */
function addTurn(turn) {
  const view = new TurnView(turn, tryAgain);
  views.push(view);
  byId("turns").append(view.node);
  return view;
}

function removeLastTurn() {
  const view = views.pop();
  view.node.remove();
  return view.turn;
}

function requestFields() {
  const system = byId("system").value;
  const messages = views.flatMap(({ turn }) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer, reasoning_content: turn.reasoning },
  ]);
  /** @param {string} id */
  const number = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  return {
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...messages.slice(0, -1)],
    reasoning_effort: byId("effort").value || undefined,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
  };
}

/**
 * @param {TurnView} view
 * @param {AbortSignal} signal
 */
async function receive(view, signal) {
  let frame = 0;
  const draw = () => {
    frame = 0;
    following(() => view.draw());
  };
  try {
    for await (const chunk of streamReply(requestFields(), byId("key").value, signal)) {
      view.add(chunk);
      frame ||= requestAnimationFrame(draw);
    }
  } catch (error) {
    view.turn.ending = signal.aborted ? "Stopped" : "Broken off";
    if (!signal.aborted) showError(error);
  }
}

/** @param {TurnView} view @param {boolean} isRunning */
function showRunning(view, isRunning) {
  byId("send").hidden = isRunning;
  byId("stop").hidden = !isRunning;
  following(() => view.setRunning(isRunning));
}

/**
 * @param {string} question
 * @param {() => void} undo puts back what was there, if no reply comes at all
 */
function ask(question, undo) {
  const view = addTurn({ question, reasoning: "", answer: "" });
  const controller = new AbortController();
  showError(null);
  showRunning(view, true);
  scroller.scrollTop = scroller.scrollHeight;
  const done = receive(view, controller.signal).then(() => {
    const { ending, reasoning, answer } = view.turn;
    running = null;
    showRunning(view, false);
    if (ending && !reasoning && !answer) {
      removeLastTurn();
      undo();
    }
    saveTurns();
  });
  running = { controller, done };
}

function tryAgain() {
  if (running) return;
  const turn = removeLastTurn();
  ask(turn.question, () => addTurn(turn));
}

async function stop() {
  running?.controller.abort();
  await running?.done;
}

async function connect() {
  try {
    const model = await describeModel(byId("key").value);
    byId("model").textContent = `${model.id} · context ${model.context_length.toLocaleString("en")}`;
    showError(null);
  } catch (error) {
    showError(error);
  }
}

function setUpComposer() {
  byId("composer").addEventListener("submit", (/** @type {Event} */ event) => {
    event.preventDefault();
    const question = prompt.value;
    if (running || !question.trim()) return;
    setPrompt("");
    ask(question, () => setPrompt(prompt.value ? `${question}\n${prompt.value}` : question));
    prompt.focus();
  });
  prompt.addEventListener("input", fitPrompt);
  prompt.addEventListener("keydown", (/** @type {KeyboardEvent} */ event) => {
    // Safari tells only by the code that Enter has just confirmed an input method's word.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  byId("stop").addEventListener("click", stop);
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) stop();
  });
  byId("new-chat").addEventListener("click", async () => {
    await stop();
    views = [];
    byId("turns").replaceChildren();
    showError(null);
    saveTurns();
    prompt.focus();
  });
}

function setUpSettings() {
  for (const id of ["system", "temperature", "max-tokens", "effort", "key"]) {
    const setting = stored(id === "key" ? "sessionStorage" : "localStorage", id);
    byId(id).value = setting.read() ?? "";
    byId(id).addEventListener("input", () => setting.write(byId(id).value));
  }
  byId("open-settings").addEventListener("click", () => byId("settings").showModal());
  byId("unlock").addEventListener("submit", connect);

  const theme = stored("localStorage", "theme");
  const { dataset } = document.documentElement;
  dataset.theme = theme.read() ?? "";
  byId("theme").addEventListener("click", () => {
    const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = isDark ? "light" : "dark";
    theme.write(dataset.theme);
  });
}

setUpComposer();
setUpSettings();
for (const turn of storedTurns.read() ?? []) addTurn(turn);
scroller.scrollTop = scroller.scrollHeight;
addEventListener("pagehide", saveTurns);
connect();
