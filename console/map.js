// The hosts, grouped by a label, and the worklets that move between them.

import { h, show } from "./dom.js";
import { badge, card, count, toneOf } from "./parts.js";

/** Past this many, a host is a square with no name. */
const NAMED = 60;
const HOP = 600;
const HOPS_SHOWN = 12;

/** The label that most hosts have, of those that part them into a few groups. @type {(hosts: Host[]) => string | undefined} */
function grouping(hosts) {
  const values = (/** @type {string} */ key) => hosts.map((host) => host.labels[key]).filter(Boolean);
  const keys = [...new Set(hosts.flatMap((host) => Object.keys(host.labels)))].sort((a, b) => Number(b === "role") - Number(a === "role") || values(b).length - values(a).length);
  return keys.find((key) => new Set(values(key)).size > 1 && new Set(values(key)).size <= 24) ?? keys.find((key) => new Set(values(key)).size === 1);
}

export class FleetMap {
  #groups = h("div", "map");
  #overlay = h("div");
  #frame = h("div", "frame", this.#groups, this.#overlay);
  /** For each run, how many of its stops have been shown, and the walk that shows them. @type {Map<string, {shown: number, dot: HTMLElement, walk: Promise<unknown>}>} */
  #walks = new Map();
  #isFirst = true;
  card = card("Fleet", h("div", "row", badge("up", "good"), badge("in trouble", "warn"), badge("down"), h("span", "dim", "A dot on a host is a worklet")), this.#frame);

  /** @param {Host[]} hosts @param {Set<string>} troubled @param {Run[]} runs */
  draw(hosts, troubled, runs) {
    const key = grouping(hosts);
    const groups = Map.groupBy(hosts, (host) => (key && host.labels[key] ? `${key}=${host.labels[key]}` : key ? "others" : "all"));
    const one = (/** @type {Host} */ host) => {
      const [tone, state] = !host.alive ? ["bad", "down"] : troubled.has(host.name) ? ["warn", "in trouble"] : host.draining ? ["plain", "draining"] : ["good", "up"];
      const title = `${host.name} is ${state}, at ${host.address}`;
      // A thousand stops for the Tab key would be a trap.
      const tabindex = hosts.length > NAMED && tone === "good" ? -1 : null;
      return h("a", { class: `host ${tone}`, href: `#/events?host=${host.name}`, title, tabindex, "data-host": host.name }, host.name, tone !== "good" && h("span", "toned", state));
    };
    this.#groups.classList.toggle("dense", hosts.length > NAMED);
    show(this.#groups, [...groups].map(([name, members]) => h("div", "group", h("h3", "", `${name} · ${count(members.length, "host")}`), h("div", "hosts", members.map(one)))));
    runs.forEach((run) => this.#follow(run));
    for (const [id, { dot, walk }] of this.#walks) {
      if (runs.every((run) => run.id !== id) && this.#walks.delete(id)) walk.then(() => dot.remove());
    }
    this.#isFirst = false;
  }

  /** @param {string} host */
  #place(host) {
    const [box, frame] = [this.#groups.querySelector(`[data-host="${CSS.escape(host)}"]`)?.getBoundingClientRect(), this.#frame.getBoundingClientRect()];
    return box ? `${box.right - frame.left - 11}px ${box.top - frame.top - 6}px` : "0 0";
  }

  /** A hop takes milliseconds, so a run is walked again at a pace that can be seen. @param {Run} run */
  #follow(run) {
    const stops = [run.origin, ...run.trail.map((hop) => hop.host), run.custodian].flatMap((host, index, all) => (host && host !== all[index - 1] ? [host] : []));
    const known = this.#walks.get(run.id) ?? { shown: this.#isFirst ? stops.length : 0, dot: h("a", { href: `#/runs/${run.id}` }), walk: Promise.resolve() };
    const [dot, last, fresh] = [known.dot, stops[stops.length - 1], stops.slice(known.shown).slice(-HOPS_SHOWN)];
    const duration = matchMedia("(prefers-reduced-motion: reduce)").matches ? 0 : HOP;
    Object.assign(dot, { className: `traveller ${toneOf(run.status)}`, title: `${run.name}: ${run.status}, on ${last}` });
    const walk = async () => {
      if (!dot.isConnected && (fresh.length > 0 || !run.ended)) this.#overlay.append(dot);
      for (const host of fresh) {
        const to = this.#place(host);
        await dot.animate({ translate: [dot.style.translate || to, to] }, { duration, easing: "ease-in-out" }).finished;
        [dot.style.translate, dot.dataset.at] = [to, host];
      }
      [dot.style.translate, dot.dataset.at] = [this.#place(last), last];
      if (run.ended && dot.isConnected) await dot.animate({ opacity: 0 }, duration).finished.then(() => dot.remove());
    };
    this.#walks.set(run.id, { shown: stops.length, dot, walk: known.walk.then(walk) });
  }
}
