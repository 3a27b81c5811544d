// Several tabs, a store that is full or forbidden, and what the page of 0.1 left behind.
import assert from "node:assert/strict";
import { QUOTA_BYTES } from "./browser.mjs";
import { browserName, downloaded, fileWith, pageTest, seeded } from "./harness.mjs";
import { until } from "./tab.mjs";

pageTest("two tabs do not overwrite each other", { replies: ["A", "Left reply.", "Right reply."] }, async ({ tab: left, relay, openTab }) => {
  await left.ask("Shared");
  const right = await openTab();
  await right.click("#chats a");
  await right.showsBranch(["Shared", "A"]);

  // Both answer the same question at once, and one renames the conversation meanwhile.
  await left.page.bringToFront();
  relay.holdAt("Left");
  await left.click("[data-action=again]");
  await left.shows(".assistant .text", /Left/);
  await right.page.bringToFront();
  await right.shows(".versions span", ["1 / 2"]); // the pager moves the buttons when it comes
  await right.click("[data-action=again]");
  await right.showsBranch(["Shared", "Right reply."]);
  await right.choose("Shared", "rename");
  await right.fill("#new-title", "Renamed");
  await right.press("Enter");
  await left.showsChats(["Renamed"]);
  relay.release();
  await right.click("[data-action=older]");
  await right.showsBranch(["Shared", "Left reply."]);
  await right.shows(".versions span", ["2 / 3"]);

  await left.fill("#prompt", "Left draft");
  await left.stored();
  await right.reload();
  await right.shows("#prompt", ["Left draft"]);
  await right.fill("#prompt", "Right draft");
  const drafts = async (path) => (await (await import(path)).read("drafts")).map(({ text }) => text).sort();
  await until(() => right.page.evaluate(drafts, "/page/data/store.js"), ["Left draft", "Right draft"]);
  await right.reload();
  await right.shows("#prompt", ["Right draft"]);
  await left.page.bringToFront();
  await left.reload();
  await left.shows("#prompt", ["Left draft"]);
  await left.showsChats(["Renamed"]);

  await left.choose("Renamed", "delete");
  await left.click("#delete .danger");
  await right.shows("#notice p", /deleted in another tab/);
  await right.shows("#prompt", ["Right draft"]);
});

/** Runs in the page. Writes noise to a database of its own until the browser refuses. */
async function fillStorage() {
  const opening = indexedDB.open("filler");
  opening.onupgradeneeded = () => opening.result.createObjectStore("noise", { autoIncrement: true });
  await new Promise((done) => (opening.onsuccess = done));
  const fits = (size) => {
    const noise = new Uint8Array(size);
    for (let at = 0; at < size; at += 65536) crypto.getRandomValues(noise.subarray(at, at + 65536));
    const transaction = opening.result.transaction("noise", "readwrite");
    transaction.objectStore("noise").add(noise);
    return new Promise((done) => (transaction.oncomplete = transaction.onabort = (event) => done(event.type === "complete")));
  };
  while (await fits(1 << 19));
  opening.result.close();
}

pageTest("a full store is reported, and loses nothing", {}, async ({ tab, relay, openTab }) => {
  if (browserName === "chromium") {
    const session = await tab.page.createCDPSession();
    await session.send("Storage.overrideQuotaForOrigin", { origin: new URL(relay.url).origin, quotaSize: QUOTA_BYTES });
  }
  await tab.ask("Early");
  await tab.stored();
  await tab.page.evaluate(fillStorage);
  await tab.reload();
  // Chromium does not tell a page its real quota.
  if (browserName === "firefox") await tab.shows("#storage p", /storage is nearly full/);

  const random = seeded(1);
  const noise = Buffer.from(Array.from({ length: 3 << 20 }, () => random(256))).toString("base64");
  const message = { id: "m", parent: "", created: 1, role: "user", text: "Big", files: [{ name: "noise", text: noise }], reasoning: "", ending: "", figures: {} };
  const big = { id: "c", title: "Big", created: 1, updated: 1, leaf: "m", messages: [message] };
  await tab.chooseFiles("#import", fileWith("big.json", JSON.stringify({ format: "rorqual-conversations", version: 1, conversations: [big] })));
  await tab.shows("#storage p", /storage is full/);
  await tab.ask("Late");
  await tab.shows("#storage p", /storage is full/);
  assert.equal(await tab.page.evaluate(() => dispatchEvent(new Event("beforeunload", { cancelable: true }))), false);
  await tab.click("#storage [data-action=export]");
  const { conversations } = JSON.parse(await downloaded(/\.json$/));
  const texts = conversations.map(({ messages }) => messages.map(({ text }) => text).join(" "));
  assert.deepEqual(texts.sort(), ["Big", "Early Hello. Late Hello."]);

  await tab.page.evaluate(() => new Promise((done) => (indexedDB.deleteDatabase("filler").onsuccess = done)));
  await tab.choose("Big", "delete");
  await tab.click("#delete .danger");
  await tab.shows("#storage p", /^(?!.*is full)/);
  const next = await openTab();
  await next.click("#chats a");
  await next.showsBranch(["Early", "Hello.", "Late", "Hello."]);
});

function forbidStorage() {
  const refuse = () => {
    throw new DOMException("forbidden", "SecurityError");
  };
  IDBFactory.prototype.open = refuse;
  for (const name of ["localStorage", "sessionStorage"]) Object.defineProperty(window, name, { get: refuse });
}

pageTest("the page works where storage is forbidden, and says so", { prepare: forbidStorage }, async ({ tab, relay }) => {
  await tab.shows("#storage p", /will not store conversations \(SecurityError\)/);
  await tab.page.select("#effort", "none");
  await tab.shows("#notice p", /would not store this setting/);
  await tab.ask("Hi");
  assert.equal(relay.requests[0].reasoning_effort, "none");
  await tab.newChat();
  await tab.click("#chats a");
  await tab.showsBranch(["Hi", "Hello."]);
});

pageTest("the conversation and settings of the 0.1 page carry over", { options: ["--api-key", "k"], replies: ["</think>Yes."] }, async ({ tab, relay }) => {
  await tab.page.evaluate(() => {
    const usage = { prompt_tokens: 20, completion_tokens: 11, prompt_tokens_details: { cached_tokens: 0 } };
    const turns = [
      { question: "Old", reasoning: "Hm.", answer: "**Kept**", thoughtSeconds: 3, usage, timings: { prefill_ms: 100, decode_ms: 1000 } },
      { question: "Older", reasoning: "", answer: "Half", ending: "Stopped" },
    ];
    const settings = { system: "Be brief.", temperature: "0", "max-tokens": "99", effort: "low", theme: "dark" };
    for (const [name, value] of Object.entries(settings)) localStorage.setItem(`rorqual.${name}`, JSON.stringify(value));
    for (const [name, value] of Object.entries({ turns, key: "k" })) sessionStorage.setItem(`rorqual.${name}`, JSON.stringify(value));
  });
  await tab.reload();
  await tab.reload();
  await tab.showsChats(["Old"]);
  await tab.showsBranch(["Old", "Kept", "Older", "Half"]);
  await tab.shows(".reasoning summary, .figures, .ending", ["Thought for 3 s", "Prompt 20 at 200 tokens/s · Reply 11 at 10.0 tokens/s", "Stopped"]);
  assert.equal(await tab.page.evaluate(() => document.documentElement.dataset.theme), "dark");
  await tab.ask("New");
  const { messages, temperature, max_tokens, reasoning_effort } = relay.requests[0];
  assert.deepEqual([temperature, max_tokens, reasoning_effort], [0, 99, "low"]);
  assert.deepEqual(messages.map(({ content }) => content), ["Be brief.", "Old", "**Kept**", "Older", "Half", "New"]);
});
