// What broke, what the fleet did about it, and what needs a person.

import { ask, keepFresh } from "./api.js";
import { h, show } from "./dom.js";
import { FleetMap } from "./map.js";
import { badge, banner, card, clip, count, empty, gaugeLink, gist, item, prose, runLink, some, when } from "./parts.js";

const SHOWN = 8;
const DAY = 86_400_000;

/** @type {(run: Run) => boolean} */
const asksAPerson = (run) => run.status === "in-doubt" || /^(approval|an answer)/.test(run.waiting_for ?? "");
/** @type {(run: Run) => boolean} */
const leftAMess = (run) => run.remains_changed.length > 0 && !run.dry_run && Date.now() - Date.parse(run.ended ?? "") < DAY;

/** Each rule and probe once, with the hosts on which it is in trouble. @type {(gauges: Gauge[]) => {broken: HTMLElement[], stuck: HTMLElement[], hosts: Set<string>}} */
function troubles(gauges) {
  /** @type {ReturnType<typeof troubles>} */
  const found = { broken: [], stuck: [], hosts: new Set() };
  for (const gauge of gauges) {
    for (const { id, when: condition } of gauge.spec.rule ?? []) {
      const states = gauge.hosts.filter((here) => here.rules[id]).map((here) => ({ host: here.host, ...here.rules[id] }));
      const [tripped, title] = [states.filter((it) => it.tripped > 0), () => [h("strong", "", gaugeLink(gauge.name)), ` / ${id}`]];
      const keys = tripped.flatMap((it) => it.tripped_keys.map((key) => clip(key, 60)));
      const spent = states.find((it) => it.breaker_open || (it.exhausted > 0 && it.tripped > 0));
      tripped.forEach((it) => it.tripped_keys.forEach((key) => found.hosts.add(key)));
      if (tripped.length > 0) found.broken.push(item(title(), badge("tripped"), [`for ${some(keys)}`, condition && [" · ", h("code", "", clip(condition, 100))]]));
      if (spent) found.stuck.push(item(title(), badge("gave up"), `Its ${spent.breaker_open ? "breaker is open" : `budget of ${spent.budget} is spent`}, so it repairs no more for now.`));
    }
    for (const { id } of gauge.spec.probe ?? []) {
      const blind = gauge.hosts.filter((here) => here.probes[id]?.unknown);
      const note = () => prose(`on ${some(blind.map((here) => here.host))} · ${clip(blind[0].probes[id].unknown ?? "", 160)}`);
      if (blind.length > 0) found.stuck.push(item([h("strong", "", gaugeLink(gauge.name)), ` / ${id}`], badge("cannot see", "warn"), note()));
    }
  }
  return found;
}

/** @type {(items: HTMLElement[], nothing: HTMLElement) => Content} */
const list = (items, nothing) =>
  items.length === 0 ? nothing : h("ul", "list", items.slice(0, SHOWN), items.length > SHOWN && item(`and ${items.length - SHOWN} more`, null, null));

/** @type {(href: string, figure: string | number, noun: string, state: string, tone: Tone | "") => HTMLElement} */
const tile = (href, figure, noun, state, tone) => h("a", { href, class: `card tile ${tone}` }, h("strong", "", figure), `${noun}${String(figure) === "1" ? "" : "s"} ${state}`);

/** @param {Visit} visit */
export async function overviewPage({ main, signal }) {
  const [top, map] = [h("div", "stack"), new FleetMap()];
  await keepFresh(signal, 1000, async () => {
    /** @type {[{hosts: Host[]}, Runs, Runs, {gauges: Gauge[]}, {decrees: Decree[]}]} */
    const [{ hosts }, latest, live, { gauges }, { decrees }] = await Promise.all([
      ask("api/v1/hosts"), ask("api/v1/runs?limit=25"), ask("api/v1/runs?unfinished=true&limit=100"), ask("api/v1/gauges"), ask("api/v1/decrees"),
    ]);
    const [down, found] = [hosts.filter((host) => !host.alive).map((host) => host.name), troubles(gauges)];
    const runItem = (/** @type {Run} */ run) => item([runLink(run), " ", h("span", "dim", when(run.launched))], badge(run.status), gist(run));
    const mess = (/** @type {Run} */ run) => item(runLink(run), badge("left changes"), `on ${some([...new Set(run.remains_changed.map((it) => it.host))])} · ${run.remains_changed[0].why}`);
    const needs = [...live.runs.filter(asksAPerson).map(runItem), ...latest.runs.filter(leftAMess).map(mess), ...found.stuck];
    const broken = [...(down.length > 0 ? [item(h("strong", "", count(down.length, "host")), badge("down"), some(down))] : []), ...found.broken];
    const verdict = needs.length > 0 ? `${count(needs.length, "thing")} ${needs.length === 1 ? "needs" : "need"} you` : broken.length > 0 ? "Something is broken" : "All is well";
    show(top,
      h("h1", "", verdict),
      decrees.map(({ freeze, by, at }) => freeze && banner("warn", h("strong", "", `${freeze.host ?? "The fleet"} is frozen. `), `${by} did that `, when(at), freeze.reason && `: ${freeze.reason}`)),
      h("div", "tiles",
        tile("#/names?query=/hosts", `${hosts.length - down.length} / ${hosts.length}`, "host", "up", down.length > 0 ? "bad" : ""),
        tile("#/gauges", found.broken.length, "rule", "tripped", found.broken.length > 0 ? "bad" : ""),
        tile("#/runs?show=unfinished", `${live.runs.length}${live.next ? "+" : ""}`, "run", "under way", live.runs.length > 0 ? "busy" : ""),
        tile("#/gauges", gauges.length, "gauge", "watching", "")),
      h("div", "columns",
        h("div", "stack",
          card("Needs you", null, list(needs, empty("Nothing", "No run waits for a person, and no rule has given up."))),
          card("What is broken", null, list(broken, empty("Nothing", gauges.length > 0 ? "Every host is up, and no rule is tripped." : "But no gauge is watching yet: `wvm apply` one.")))),
        card("What the fleet did", h("a", { href: "#/runs" }, "All runs"), list(latest.runs.slice(0, 6).map(runItem), empty("No runs yet", "A gauge dispatches one when it sees trouble, or you can launch one.")))));
    show(main, top, map.card);
    map.draw(hosts, found.hosts, [...new Map([...latest.runs, ...live.runs].map((run) => [run.id, run])).values()]);
  });
}
