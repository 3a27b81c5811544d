// Drives the Chromium that is on the PATH.
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

/** It can reach nothing but loopback. */
export function launch() {
  const executablePath = process.env.PATH.split(delimiter)
    .flatMap((folder) => ["chromium", "chromium-browser"].map((name) => join(folder, name)))
    .find(existsSync);
  if (!executablePath) throw new Error("chromium is not on the PATH");
  const offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"];
  return chromium.launch({ executablePath, args: ["--disable-gpu", ...offline] });
}

/**
 * @param {import("playwright-core").Page} page
 * @param {string} text
 */
export async function send(page, text) {
  await page.fill("#prompt", text);
  await page.press("#prompt", "Enter");
}

/**
 * Sends a message, waits for the whole reply, and returns that turn.
 * @param {import("playwright-core").Page} page
 * @param {string} text
 */
export async function ask(page, text) {
  const turn = page.locator("article").nth(await page.locator("article").count());
  await send(page, text);
  await turn.locator(".outcome").waitFor();
  return turn;
}
