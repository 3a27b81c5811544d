// One question and its reply: what the stream adds to it, and how it is shown.
import { copyText, updateChildren } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

/**
 * Plain data, which outlasts a reload.
 * @typedef {object} Turn
 * @property {string} question
 * @property {string} reasoning
 * @property {string} answer
 * @property {number} [thoughtSeconds]
 * @property {{processed: number, cache: number, total: number}} [progress]
 * @property {{prompt_tokens: number, completion_tokens: number, prompt_tokens_details: {cached_tokens: number}}} [usage]
 * @property {{prefill_ms: number, decode_ms: number}} [timings]
 * @property {string} [ending] why the reply is incomplete
 */

/** @param {number} n */
const count = (n) => Math.round(n).toLocaleString("en");

/** @param {number} tokens @param {number} ms */
function speed(tokens, ms) {
  const rate = (1000 * tokens) / ms;
  return tokens > 0 && ms > 0 ? ` at ${rate < 100 ? rate.toFixed(1) : count(rate)} tokens/s` : "";
}

/** @param {Turn} turn */
function figures({ usage, timings, ending }) {
  if (!usage || !timings) return ending ?? "";
  const cached = usage.prompt_tokens_details.cached_tokens;
  const prompt = `Prompt ${count(usage.prompt_tokens)}${cached ? ` (${count(cached)} cached)` : ""}`;
  const parts = [
    prompt + speed(usage.prompt_tokens - cached, timings.prefill_ms),
    `Reply ${count(usage.completion_tokens)}${speed(usage.completion_tokens - 1, timings.decode_ms)}`,
  ];
  return (ending ? [...parts, ending] : parts).join(" · ");
}

export class TurnView {
  #thinkingSince = 0;
  #isRunning = false;
  #shownAnswer = "";
  #shownReasoning = document.createTextNode("");

  /**
   * @param {Turn} turn
   * @param {() => void} tryAgain
   */
  constructor(turn, tryAgain) {
    this.turn = turn;
    const template = /** @type {HTMLTemplateElement} */ (document.getElementById("turn"));
    this.node = document.importNode(template.content.firstElementChild, true);
    this.#part(".question").textContent = turn.question;
    this.#part(".reasoning div").append(this.#shownReasoning);
    this.#part(".again").addEventListener("click", tryAgain);
    this.node.addEventListener("click", ({ target }) => {
      const button = /** @type {HTMLElement} */ (target);
      const code = button.closest("figure")?.querySelector("pre");
      if (button.matches(".copy")) copyText(code ? code.textContent : turn.answer, button);
    });
    this.draw();
  }

  /** @param {string} selector @returns {HTMLElement} */
  #part(selector) {
    return this.node.querySelector(selector);
  }

  /** @param {boolean} isRunning */
  setRunning(isRunning) {
    this.#isRunning = isRunning;
    this.node.ariaBusy = String(isRunning);
    this.draw();
  }

  /** @param {any} chunk of a Chat Completion */
  add(chunk) {
    const { turn } = this;
    const { delta, finish_reason } = chunk.choices[0] ?? {};
    if (delta?.reasoning_content) {
      this.#thinkingSince ||= performance.now();
      turn.thoughtSeconds = (performance.now() - this.#thinkingSince) / 1000;
      turn.reasoning += delta.reasoning_content;
    }
    turn.answer += delta?.content ?? "";
    turn.progress = chunk.prompt_progress ?? turn.progress;
    turn.usage ??= chunk.usage;
    turn.timings ??= chunk.timings;
    if (finish_reason === "length")
      turn.ending = chunk.finish_detail === "repetition" ? "Stopped for repeating itself" : "Cut off at the token limit";
  }

  #drawProgress() {
    const { processed, total } = this.turn.progress ?? {};
    if (total) Object.assign(this.#part("progress"), { max: total, value: processed });
    this.#part(".waiting span").textContent = total
      ? `Reading the prompt: ${count(processed)} of ${count(total)} tokens`
      : "Waiting for the model";
  }

  draw() {
    const { reasoning, answer, thoughtSeconds } = this.turn;
    this.#part(".waiting").hidden = !this.#isRunning || reasoning !== "" || answer !== "";
    this.#drawProgress();
    this.#part(".reasoning").hidden = !reasoning.trim();
    const seconds = `${count(Math.max(1, thoughtSeconds ?? 0))} s`;
    this.#part("summary").textContent = this.#isRunning && !answer ? `Thinking… ${seconds}` : `Thought for ${seconds}`;
    this.#shownReasoning.appendData(reasoning.slice(this.#shownReasoning.length));
    if (answer !== this.#shownAnswer) updateChildren(this.#part(".answer"), renderMarkdown(answer));
    this.#shownAnswer = answer;
    this.#part(".outcome").hidden = this.#isRunning;
    this.#part(".figures").textContent = figures(this.turn);
  }
}
