// The chat page in headless Chromium, against rorqual-scripted.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { withServer } from "../clients/scripted.mjs";
import { ask, launch, send } from "./browser.mjs";

const browser = await launch();
const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"] });
context.setDefaultTimeout(120_000); // only a hang takes that long
const page = await context.newPage();
after(() => browser.close());

const requests = [];
const faults = [];
page.on("request", (request) => requests.push(request));
page.on("pageerror", (error) => faults.push(error.message));
page.on("dialog", (dialog) => faults.push("a script ran") && dialog.dismiss());
page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));

/**
 * Each server has a port, and so a storage, of its own.
 * @param {string} name
 * @param {string[]} replies
 * @param {string[]} options
 * @param {(log: () => string) => Promise<void>} use
 */
function pageTest(name, replies, options, use) {
  test(name, () =>
    withServer(replies, { options: ["--threads", "1", ...options] }, async (url, log) => {
      requests.length = faults.length = 0;
      await page.goto(url);
      await use(log);
      assert.deepEqual(faults, []);
      assert.deepEqual(requests.map((request) => request.url()).filter((to) => !to.startsWith(`${url}/`)), []);
    }),
  );
}

const lastBody = () => requests.findLast((request) => request.method() === "POST").postDataJSON();
const clipboard = () => page.evaluate(() => navigator.clipboard.readText());

const code = 'puts("<b>"); // é😀';
const answer = `## Plan\n\nUse **one** call:\n\n\`\`\`c\n${code}\n\`\`\``;

pageTest("holds a conversation", [`Let me see.</think>${answer}`, "Second.", "Third."], [], async () => {
  await page.getByText("context 131,072").waitFor();
  const first = await ask(page, "Hi");
  assert.equal(await first.locator(".answer h2").textContent(), "Plan");
  assert.equal(await first.locator("pre").textContent(), code);
  assert.match(await first.locator(".figures").textContent(), /^Prompt \d+ at [\d.,]+ tokens\/s · Reply \d+ at [\d.,]+ tokens\/s$/);
  assert.equal(await page.getByText("Let me see.").isVisible(), false);
  await first.getByText(/Thought for/).click();
  assert.equal(await page.getByText("Let me see.").isVisible(), true);
  await first.locator("figure .copy").click();
  await first.getByText("Copied").waitFor();
  assert.equal(await clipboard(), code);

  await page.selectOption("#effort", "none");
  await page.click("#open-settings");
  await page.fill("#system", "Be brief.");
  await page.fill("#temperature", "0");
  await page.getByText("Done").click();
  await page.reload();
  const second = await ask(page, "More");
  assert.equal(await second.locator(".answer").textContent(), "Second.");
  assert.equal(await second.locator(".reasoning").isVisible(), false);
  assert.equal(lastBody().temperature, 0);
  assert.deepEqual(lastBody().messages, [
    { role: "system", content: "Be brief." },
    { role: "user", content: "Hi" },
    { role: "assistant", content: answer, reasoning_content: "Let me see." },
    { role: "user", content: "More" },
  ]);
  await second.getByText("Try again").click();
  await second.getByText("Third.").waitFor();
  assert.equal(lastBody().messages.length, 4);
  await page.click("#new-chat");
  await page.locator("#welcome").waitFor();
});

const markup = [
  "<script>alert(1)</script>",
  "<img src=x onerror=alert(2)>",
  "[click](javascript:alert(3))",
  '<a href="javascript:alert(4)">here</a> &amp; <style>*{display:none}</style>',
].join("\n");

pageTest("markup stays text", [`${markup}</think>${markup}\n\n![a picture](http://127.0.0.1/x.png)`], [], async () => {
  const turn = await ask(page, markup);
  for (const part of [".question", ".reasoning div", ".answer p"])
    assert.equal(await turn.locator(part).first().textContent(), markup);
  assert.equal(await turn.locator(".answer p").first().isVisible(), true);
  assert.equal(await turn.locator("script, img, style").count(), 0);
  assert.deepEqual(await turn.locator("a").allTextContents(), ["a picture"]);
});

const endless = Array.from({ length: 20_000 }, (_, i) => i).join(" ");

pageTest("streams, shows progress and stops", [endless], ["--nothink", "-n", "120k", "--chunk", "64"], async (log) => {
  await send(page, "Count");
  await page.getByText("0 1 2 3").waitFor();
  await page.click("#stop");
  await page.getByText("Stopped").waitFor();
  assert.ok(endless.startsWith(await page.locator(".answer").textContent()));

  await send(page, endless);
  await page.getByText(/Reading the prompt: [1-9][\d,]* of 1\d\d,\d\d\d tokens/).waitFor();
  assert.match(log(), /client left/);
  assert.ok(await page.locator("progress").last().evaluate((bar) => bar.position > 0 && bar.position < 1));
  await page.keyboard.press("Escape");
  await page.locator("#send").waitFor();
  assert.equal(await page.inputValue("#prompt"), endless);
  assert.equal(await page.locator("article").count(), 1);
});

pageTest("asks for the key, and keeps a refused message", ["Welcome back to a long reply"], ["--nothink", "-n", "7", "--ctx", "256", "--api-key", "sésame"], async () => {
  await page.fill("#key", "wrong");
  await page.press("#key", "Enter");
  await page.getByText("That key was refused").waitFor();
  await page.fill("#key", "sésame");
  await page.press("#key", "Enter");
  await page.getByText("context 256").waitFor();
  await page.reload();
  assert.match(await (await ask(page, "Hi")).innerText(), /Welcome[^]*Cut off at the token limit/);

  await send(page, "7".repeat(300));
  await page.getByText("maximum context length is 256").waitFor();
  assert.equal(await page.inputValue("#prompt"), "7".repeat(300));
});

pageTest("follows the system's theme until told otherwise", ["Hi"], [], async () => {
  const isDark = () => page.evaluate(() => parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 64);
  assert.equal(await isDark(), false);
  await page.emulateMedia({ colorScheme: "dark" });
  assert.equal(await isDark(), true);
  await page.click("#theme");
  await page.reload();
  assert.equal(await isDark(), false);
});

const markdownCases = {
  "*a* _b_ **c** __d__ ~~e~~ ***f***": "p(em(a) em(b) strong(c) strong(d) del(e) strong(em(f)))",
  "**a *b* c** and *d **e** f*": "p(strong(a em(b) c) and em(d strong(e) f))",
  "2 * 3 * 4, snake_case_name, \\*x\\*, \\(a_1 * b_2*\\)": "p(2 * 3 * 4, snake_case_name, *x*, \\(a_1 * b_2*\\))",
  "`a*b*` and `` ` ``": "p(code(a*b*) and code(`))",
  "[**a**](https://example.org/b_(c)), https://example.org/d.": "p(a(strong(a)), a(https://example.org/d).)",
  "# A\r\ntext\n\n---\n> b\n> > c": "h1(A)p(text)hr()blockquote(p(b)blockquote(p(c)))",
  "Do:\n1. a\n   - b\n   - c\n\n2. d\n- e": "p(Do:)ol(li(p(a)ul(li(p(b))li(p(c))))li(p(d)))ul(li(p(e)))",
  "- a\n  ```\n  # b\n  ```\nc": "ul(li(p(a)figure(# b)))p(c)",
  "````md\n```\n*a*\n```\n````\n~~~\nopen": "figure(```\n*a*\n```)figure(open)",
  "a | b\n:-|-:\n| 1 \\| 2 | *3* |": "div(table(tr(th(a)th(b))tr(td(1 | 2)td(em(3)))))",
};

pageTest("renders Markdown", ["Hi"], [], async () => {
  const outlines = await page.evaluate(async (texts) => {
    const { renderMarkdown } = await import("./page/markdown.js");
    const outline = (node) => {
      if (!node.localName) return node.data;
      const inner = node.matches("figure") ? node.lastChild.textContent : [...node.childNodes].map(outline).join("");
      return `${node.localName}(${inner})`;
    };
    return texts.map((text) => renderMarkdown(text).map(outline).join(""));
  }, Object.keys(markdownCases));
  assert.deepEqual(outlines, Object.values(markdownCases));

  // Whatever the marks around them, all words are shown, in order, in elements of ours.
  const failures = await page.evaluate(async () => {
    const { renderMarkdown } = await import("./page/markdown.js");
    const marks = ["\n", "\n\n", " ", "  ", "*", "**", "_", "`", "\n```c\n", "\n- ", "\n1. ", "> ", "# ", "|", "\n|-|-|\n", "<i>", "[", "]", "\\", "~~", '"', "/*"];
    let seed = 1;
    const random = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
    const texts = Array.from({ length: 1000 }, () =>
      Array.from({ length: 30 }, () => (random(3) ? marks[random(marks.length)] : "xyz"[random(3)])).join(""),
    );
    return [...texts, `${"> - ".repeat(5000)}x`, "**x [`_".repeat(2000)].filter((text) => {
      const root = document.createElement("div");
      root.append(...renderMarkdown(text));
      root.querySelectorAll("button").forEach((button) => button.remove());
      const words = (from) => from.replace(/[^xyz]/g, "");
      return words(root.textContent) !== words(text) || root.querySelector("i");
    });
  });
  assert.deepEqual(failures, []);
});
