// The latest events, and those that come.

import { ask, keepFresh, Refusal, search } from "./api.js";
import { h, show } from "./dom.js";
import { banner, clip, empty, field, filters, json, prose, table, unanswered } from "./parts.js";

const KEPT = 200;

/** @typedef {{id: string, events: CloudEvent[], dropped: number, problems: string[], unreachable: string[]}} Delivery */

/** @type {(event: CloudEvent) => Content[]} */
const row = (event) => [
  h("time", { class: "dim", title: event.time }, new Date(event.time).toLocaleTimeString()), h("span", "", event.host), h("code", "", clip(event.type, 60)),
  h("details", { id: `${event.source}/${event.id}` }, h("summary", "", h("code", "dim", clip(JSON.stringify(event.data), 140))), json(event)),
];

/** @param {Visit} visit */
export async function eventsPage({ main, query, signal }) {
  const [type, host, condition] = ["type", "host", "when"].map((name) => query.get(name));
  const box = (/** @type {string} */ name, /** @type {string} */ placeholder) => h("input", { name, value: query.get(name), placeholder });
  const wide = field("Condition", box("when", "event.data.status >= 500"));
  wide.className = "grow";
  const hold = h("button", { "aria-pressed": "false", onclick: () => ([isHeld, hold.textContent, hold.ariaPressed] = [!isHeld, isHeld ? "Pause" : "Resume", String(!isHeld)]) }, "Pause");
  const list = h("div", "stack", h("p", "empty", "Loading…"));
  show(main, h("div", "row apart", h("h1", "", "Events"), hold), filters("events", field("Type", box("type", "any")), field("Host", box("host", "any")), wide), list);
  const terms = [type && `event.type == ${JSON.stringify(type)}`, host && `event.host == ${JSON.stringify(host)}`, condition && `(${condition})`];
  const subscribe = () => /** @type {Promise<Delivery>} */ (ask("api/v1/subscriptions", { when: terms.filter(Boolean).join(" && ") || null, follow: true }));
  let [isHeld, dropped] = [false, 0];
  try {
    let { id } = await subscribe();
    // Hosts judge the condition as events come, so it cannot be asked of the past.
    let events = condition ? [] : (await /** @type {Promise<Delivery>} */ (ask(`api/v1/events?${search({ type, host, limit: "50" })}`))).events;
    await keepFresh(signal, 300, async () => {
      const delivery = await /** @type {Promise<Delivery>} */ (ask(`api/v1/subscriptions/${id}`)).catch((error) => (error.status === 404 ? subscribe() : Promise.reject(error)));
      const fresh = delivery.events.slice(-KEPT).filter((it) => !events.some((old) => old.id === it.id && old.source === it.source));
      [id, dropped, events] = [delivery.id ?? id, dropped + delivery.dropped, [...events, ...fresh].slice(-KEPT)];
      const nothing = empty("Listening", type || host || condition ? "No event has matched yet." : "Events show here as they come. `wvm emit hello` raises one.");
      if (isHeld) return;
      show(list,
        unanswered(delivery.unreachable), delivery.problems.map((why) => banner("warn", prose(why))),
        dropped > 0 && banner("warn", `${dropped} came too quickly to be shown. Narrow the filter.`),
        h("div", "card events", events.length > 0 ? table(["Time", "Host", "Type", "Data"], events.toReversed().map(row)) : nothing));
    });
  } catch (error) {
    if (!(error instanceof Refusal) || ![400, 422].includes(error.status)) throw error;
    show(list, banner("bad", prose(error.message)));
  }
}
