// Launching a worklet from a form that is made from its parameters.

import { ask, search } from "./api.js";
import { h, show } from "./dom.js";
import { badge, banner, card, count, empty, form, item, paramFields } from "./parts.js";

/** @param {Visit} visit */
export async function launchPage({ main, query, me }) {
  /** @type {[Offer[], {hosts: Host[]}]} */
  const [offers, { hosts }] = await Promise.all([ask("api/worklets"), ask("api/v1/hosts")]);
  const title = h("h1", "", "Launch");
  if (!me.powers.includes("run")) return show(main, title, h("div", "card", empty("You can look, but not launch", "That takes the role `runner`.")));
  if (offers.length === 0) return show(main, title, h("div", "card", empty("No worklets here", "Start the console as `wvm console FOLDER`, or make one with `wvm new NAME`.")));
  const chosen = offers.find((it) => it.path === query.get("worklet")) ?? offers[0];
  const offer = (/** @type {Offer} */ it) =>
    item(h("a", { href: `#/launch?${search({ worklet: it.path })}`, "aria-current": it === chosen && "true" }, h("strong", "", it.name ?? it.path)),
      it.error ? badge("has mistakes") : it === chosen && badge("chosen", "busy"), it.description ?? (it.steps && count(it.steps, "step")));
  // Enter presses the first button, so that is the one that changes nothing.
  const buttons = [h("button", { value: "dry" }, "Dry run"), h("button", { class: "primary", value: "real" }, "Launch")];
  const launch = async (/** @type {Record<string, string>} */ params, /** @type {string} */ button) => {
    /** @type {Run} */
    const run = await ask("api/runs", { path: chosen.path, params, dry_run: button !== "real" });
    location.hash = `#/runs/${run.id}`;
  };
  const fields = [paramFields(chosen.params ?? {}, hosts), h("p", "dim", "A dry run walks the route and makes its reads, and only reports its changes.")];
  const detail = chosen.error ? banner("bad", h("pre", "", chosen.error)) : form(fields, buttons, launch);
  show(main, title, h("div", "columns", card("Worklets", null, h("ul", "list", offers.map(offer))), card(chosen.name ?? chosen.path, null, detail)));
}
