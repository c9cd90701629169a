// Launching a worklet from a form that is made from its parameters.

import { useState } from "preact/hooks";
import { ask, search, usePolled } from "./api.js";
import { h, mount } from "./dom.js";
import { changed, controls, Form, launch } from "./forms.js";
import { badge, banner, card, count, empty, item, list, loaded } from "./parts.js";

/** @type {(offer: Offer, isChosen: boolean) => View} */
function offerItem({ path, name, error, description, steps }, isChosen) {
  const link = { href: `#/launch?${search({ worklet: path })}`, "aria-current": isChosen ? "true" : undefined };
  const state = error
    ? badge({ text: "has mistakes", tone: "bad" })
    : isChosen && badge({ text: "chosen", tone: "busy" });
  return item(path, h("a", link, h("strong", "", name ?? path)), state, description ?? (steps && count(steps, "step")));
}

/** @param {{offer: Offer, visit: Visit}} props */
function LaunchForm({ offer: { path, fields = [] }, visit }) {
  const [nonce] = useState(() => crypto.randomUUID());
  return mount(Form, {
    content: [
      controls(fields),
      h("p", "dim", "A dry run walks the route and makes its reads, and only reports its changes."),
    ],
    // Enter presses the first button, so that is the one that changes nothing.
    buttons: [h("button", { value: "dry" }, "Dry run"), h("button", { class: "primary", value: "real" }, "Launch")],
    send: (values, button) =>
      launch(visit, "api/runs", nonce, { path, params: changed(fields, values), dry_run: button !== "real" }),
  });
}

/** @param {Visit} visit */
export function LaunchPage(visit) {
  /** @type {Polled<Offer[]>} */
  const polled = usePolled(
    () => ask("api/worklets"),
    (offers) => (offers ? Infinity : visit.pause),
  );
  const draw = (/** @type {Offer[]} */ offers) => {
    const chosen = offers.find((offer) => offer.path === visit.query.get("worklet")) ?? offers[0];
    if (!chosen) {
      return h(
        "div",
        "card",
        empty("No worklets here", "Start the console as `wvm console FOLDER`, or make one with `wvm new NAME`."),
      );
    }
    const items = offers.map((offer) => offerItem(offer, offer === chosen));
    const detail = chosen.error
      ? banner("bad", h("pre", "", chosen.error))
      : mount(LaunchForm, { key: chosen.path, offer: chosen, visit });
    return h("div", "columns", card("Worklets", null, list(items, 0)), card(chosen.name ?? chosen.path, null, detail));
  };
  const refusal = h("div", "card", empty("You can look, but not launch", "That takes the role `runner`."));
  return [h("h1", "", "Launch"), visit.me.powers.includes("run") ? loaded(polled, draw) : refusal];
}
