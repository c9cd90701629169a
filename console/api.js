// Requests to `wvm console`, and asking again for as long as a page is shown.

import { useEffect, useState } from "preact/hooks";

export class Refusal extends Error {
  /** A status of 0 means that no answer came. @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Keeps the digits of a number that JavaScript would round. @type {(key: string, value: unknown, context?: {source?: string}) => unknown} */
function keepDigits(_, value, context) {
  const digits = context?.source ?? "";
  return /^-?\d+$/.test(digits) && !Number.isSafeInteger(value) ? JSON.rawJSON(digits) : value;
}

/** The answer as it was sent. @type {(path: string, body?: object, signal?: AbortSignal) => Promise<string>} */
export async function askForText(path, body, signal) {
  const headers = { authorization: `Bearer ${localStorage.getItem("session")}`, "content-type": "application/json" };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  let response, text;
  try {
    response = await fetch(path, { ...request, headers, signal });
    text = await response.text();
  } catch {
    const doubt = body ? " What you asked for may have been done." : "";
    throw new Refusal(0, `\`wvm console\` has not answered. Is it still running?${doubt}`);
  }
  if (response.ok) return text;
  const isExplained = response.headers.get("content-type") === "application/json";
  const unexplained = `\`wvm console\` could not read the request, and answered with the status ${response.status}.`;
  throw new Refusal(response.status, isExplained ? JSON.parse(text).error : unexplained);
}

/** @type {<T>(path: string, body?: object, signal?: AbortSignal) => Promise<T>} */
export const ask = async (path, body, signal) => JSON.parse(await askForText(path, body, signal), keepDigits);

/** @type {(error: unknown) => string} */
export const reason = (error) => (error instanceof Error ? error.message : String(error));

/** Whether asking again would get the same refusal. @type {(error: unknown) => boolean} */
export const isMistake = (error) => error instanceof Refusal && error.status >= 400 && error.status < 500;

/** A query string that leaves out what is empty. @type {(values: Record<string, string | null | undefined>) => string} */
export function search(values) {
  const given = Object.entries(values).flatMap(([name, value]) => (value ? [[name, value]] : []));
  return String(new URLSearchParams(given));
}

/** @type {(milliseconds: number) => Promise<void>} */
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Has every part of the page ask again at once, as after an order. */
export const refresh = () => dispatchEvent(new Event("refresh"));

addEventListener("visibilitychange", refresh);

/** Ends after this long, or at a refresh. @type {(milliseconds: number, signal: AbortSignal) => Promise<void>} */
async function pauseUntilRefresh(milliseconds, signal) {
  const over = new AbortController();
  await new Promise((resolve) => {
    addEventListener("refresh", resolve, { signal: AbortSignal.any([signal, over.signal]) });
    if (milliseconds < Infinity) setTimeout(resolve, milliseconds);
  });
  over.abort();
}

/**
 * Loads something again and again while it is shown, and less often the longer that takes. What was loaded stays if it
 * cannot be renewed. `load` is given what it gave last time, and `every` gives the pause that follows.
 * @template T
 * @param {(earlier: T | undefined) => Promise<T>} load
 * @param {(latest: T | undefined) => number} every
 * @returns {Polled<T>}
 */
export function usePolled(load, every) {
  const [polled, setPolled] = useState(/** @type {Polled<T>} */ ({}));
  useEffect(() => {
    const leaving = new AbortController();
    let refreshes = 0;
    addEventListener("refresh", () => refreshes++, { signal: leaving.signal });
    const keepLoading = async () => {
      /** @type {Polled<T>} */
      let latest = {};
      while (!leaving.signal.aborted) {
        const start = Date.now();
        const refreshesBefore = refreshes;
        try {
          latest = { data: await load(latest.data), at: Date.now() };
        } catch (error) {
          latest = { ...latest, error };
        }
        setPolled(latest);
        const wait = Math.max(every(latest.data), latest.error ? 0 : 2 * (Date.now() - start));
        if (refreshes === refreshesBefore) await pauseUntilRefresh(document.hidden ? Infinity : wait, leaving.signal);
      }
    };
    keepLoading();
    return () => leaving.abort();
  }, []);
  return polled;
}
