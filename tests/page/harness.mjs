// Runs tests against rorqual-scripted, in the browser that PAGE_BROWSER names.
import assert from "node:assert/strict";
import { mkdirSync, readFileSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { scratch, withServer } from "../clients/scripted.mjs";
import { launch } from "./browser.mjs";
import { Relay } from "./relay.mjs";
import { Tab, until } from "./tab.mjs";

export const browserName = process.env.PAGE_BROWSER ?? "chromium";
const downloads = join(scratch, "downloads");
mkdirSync(downloads);
export const browser = await launch(browserName, downloads);
after(() => browser.close());

/** @param {string} name @param {string | Uint8Array} contents @returns {string} its path */
export function fileWith(name, contents) {
  writeFileSync(join(scratch, name), contents);
  return join(scratch, name);
}

/** Waits for the download, and removes it. @param {RegExp} name @returns {Promise<string>} its text */
export async function downloaded(name) {
  const isDone = (names) => names.length === 1 && name.test(names[0]) && readFileSync(join(downloads, names[0])).length > 0;
  await until(() => isDone(readdirSync(downloads)) || readdirSync(downloads), true);
  const path = join(downloads, readdirSync(downloads)[0]);
  const text = readFileSync(path, "utf8");
  rmSync(path);
  return text;
}

/** Firefox reports a font whose download a reload has cancelled (NS_BINDING_ABORTED) as an error of the page. */
const CANCELLED_FONT = /^Error: downloadable font: download failed .* status=2152398850 /;

/** Runs in the page before its own code. */
function reportViolations() {
  addEventListener("securitypolicyviolation", (event) => reportError(new Error(`refused: ${event.violatedDirective} ${event.blockedURI}`)));
}

/**
 * @typedef {object} Scene
 * @property {Tab} tab
 * @property {Relay} relay
 * @property {(prepare?: () => void) => Promise<Tab>} openTab `prepare` runs in the page before its own code
 * @property {() => string} log the server's
 * @property {string[]} faults uncaught errors, and what the content security policy refused; must end empty
 */

/**
 * @param {string} name
 * @param {{replies?: string[], options?: string[], prepare?: () => void}} setting the last reply repeats
 * @param {(scene: Scene) => Promise<void>} use
 */
export function pageTest(name, { replies = ["Hello."], options = ["--nothink"], prepare }, use) {
  test(`${browserName}: ${name}`, async () => {
    await withServer(replies, { options: ["--threads", "1", ...options] }, async (url, log) => {
      const relay = await Relay.open(url);
      const faults = [];
      const pages = [];
      const openTab = async (script = prepare) => {
        const page = await browser.newPage();
        pages.push(page);
        page.on("pageerror", (error) => CANCELLED_FONT.test(String(error)) || faults.push(String(error)));
        await page.evaluateOnNewDocument(`(${reportViolations})(); (${script ?? "() => {}"})();`);
        const tab = new Tab(page);
        await tab.goto(relay.url);
        return tab;
      };
      try {
        await use({ tab: await openTab(), relay, openTab, log, faults });
        assert.deepEqual(faults, []);
      } catch (error) {
        if (faults.length) console.error(faults);
        throw error;
      } finally {
        for (const page of pages) if (!page.isClosed()) await page.close();
        relay.close();
      }
    });
  });
}

/** @param {number} seed @returns {(limit: number) => number} */
export const seeded = (seed) => (limit) => (seed = (seed * 48271) % 2147483647) % limit;
