// Requests to `wvm console`, and asking again for as long as a page is shown.

import { part } from "./dom.js";

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @type {<T>(path: string, body?: object) => Promise<T>} */
export async function ask(path, body) {
  const headers = { authorization: `Bearer ${localStorage.getItem("session") ?? ""}`, "content-type": "application/json" };
  const response = await fetch(path, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers }).catch(() => {
    throw new Refusal(0, "`wvm console` does not answer. Is it still running?");
  });
  const text = await response.text();
  if (response.ok) return JSON.parse(text);
  throw new Refusal(response.status, text.startsWith("{") ? JSON.parse(text).error : text || response.statusText);
}

/** @type {(error: unknown) => string} */
export const reason = (error) => (error instanceof Error ? error.message : String(error));

/** @type {(values: Record<string, string | null | undefined>) => string} */
export const search = (values) => String(new URLSearchParams(Object.entries(values).flatMap(([name, value]) => (value ? [[name, value]] : []))));

/** @type {(milliseconds: number) => Promise<void>} */
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Draws a page again and again, less often the longer the fleet takes to answer. What is shown stays if it cannot be renewed.
 * @param {AbortSignal} signal
 * @param {number} milliseconds
 * @param {() => Promise<void>} draw
 */
export async function keepFresh(signal, milliseconds, draw) {
  const offline = part("#offline");
  for (let drawn = null; !signal.aborted; ) {
    const start = performance.now();
    try {
      if (!drawn || !document.hidden) await draw();
      [drawn, offline.hidden] = [new Date(), true];
    } catch (error) {
      if (!drawn || (error instanceof Refusal && error.status === 401)) throw error;
      [offline.textContent, offline.hidden] = [`This is as of ${drawn.toLocaleTimeString()}. ${reason(error)}`, signal.aborted];
    }
    await pause(Math.max(milliseconds, 4 * (performance.now() - start)));
  }
}
