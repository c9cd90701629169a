// The gauges; and one with its plots, its rules and its operators.

import { ask, keepFresh, search } from "./api.js";
import { h, show } from "./dom.js";
import { badge, banner, card, clip, count, dialog, empty, field, filters, gaugeLink, item, prose, select, some, table, toast, track, unanswered, when } from "./parts.js";
import { figures, plot, thresholds } from "./plot.js";
import { diagram } from "./route.js";

const PLOTS = 4;
const SAMPLES = 600;

/** @type {() => Promise<{gauges: Gauge[], unreachable: string[]}>} */
const load = () => ask("api/v1/gauges");
/** @type {(gauge: Gauge) => RuleState[]} */
const states = (gauge) => gauge.hosts.flatMap((here) => Object.values(here.rules));

/** @type {(gauge: Gauge) => HTMLElement} */
function standing(gauge) {
  if (states(gauge).some((it) => it.tripped > 0)) return badge("tripped");
  if (gauge.hosts.some((here) => Object.values(here.probes).some((it) => it.unknown))) return badge("cannot see", "warn");
  if (gauge.silences.length > 0) return badge("silenced", "plain");
  return gauge.hosts.length > 0 ? badge("clear", "good") : badge("on no host", "warn");
}

/** @param {Visit} visit */
export async function gaugesPage({ main, signal }) {
  const row = (/** @type {Gauge} */ it) => [
    h("strong", "", gaugeLink(it.name)), standing(it), [h("code", "", it.on), h("span", "dim", ` · ${count(it.hosts.length, "host")}`)],
    `fired ${count(states(it).reduce((sum, rule) => sum + rule.dispatched, 0), "time")}`, h("span", "dim", `by ${it.signer}, `, when(it.applied)),
  ];
  await keepFresh(signal, 2000, async () => {
    const { gauges, unreachable } = await load();
    const list = gauges.length > 0 ? table(["Gauge", "State", "On", "Rules", "Applied"], gauges.map(row)) : empty("No gauges yet", "`wvm apply gauge.toml` has the fleet watch something.");
    show(main, h("h1", "", "Gauges"), unanswered(unreachable), h("div", "card", list));
  });
}

/** @type {(gauge: Gauge, rule: RuleSpec) => HTMLElement} */
function ruleItem(gauge, rule) {
  const all = gauge.hosts.flatMap((here) => here.rules[rule.id] ?? []);
  const [keys, spent, budget] = [all.flatMap((it) => it.tripped_keys), Math.max(0, ...all.map((it) => it.spent)), all[0]?.budget];
  const [last, error, most] = [all.find((it) => it.last_run)?.last_run, all.find((it) => it.error)?.error, parseInt(budget ?? "1")];
  return item(
    [h("strong", "", rule.id), keys.length > 0 && ` for ${some(keys.map((key) => clip(key, 60)))}`],
    [all.some((it) => it.shadow) && badge("shadow", "plain"), all.some((it) => it.breaker_open) && badge("breaker open"), keys.length > 0 ? badge("tripped") : badge("clear", "good")],
    [
      h("p", "", rule.when && ["when ", h("code", "", rule.when)], rule.for && ` for ${rule.for}`, rule.dispatch && ` → ${rule.dispatch}`),
      budget && [h("p", "", `Budget ${budget} for each key. The busiest has spent ${spent}. `, last && h("a", { href: `#/runs/${last}` }, "Last run")), track(0, Math.min(1, spent / most), spent >= most ? "bad" : "busy")],
      error && h("p", "toned bad", prose(clip(error, 400))),
    ]);
}

/** @type {(gauge: Gauge) => void} */
function silence(gauge) {
  const every = "every rule";
  const fields = [
    field("Rule", select("part", [every, ...(gauge.spec.rule ?? []).map((it) => it.id)])),
    field("For", h("input", { name: "lasts", value: "1h", required: true }), "Such as 30m or 2h"),
    field("Key", h("input", { name: "key", placeholder: "every key" })),
  ];
  dialog(`Silence ${gauge.name}`, fields, "Silence", ({ part, lasts, key }) =>
    ask("api/silences", { gauge: gauge.name, part: part === every ? null : part, key: key || null, lasts }).then(() => `Silenced for ${lasts}.`));
}

/** @type {(silence: Silence, me: Me) => HTMLElement} */
function silenceBanner({ until, ...what }, me) {
  const lift = () => ask("api/silences", { gauge: what.gauge, part: what.part, host: what.host, key: what.key }).then(() => toast("Lifted."), (error) => toast(error.message));
  const text = [what.part ? `Rule ${what.part}` : "Every rule", " is silenced", what.key && ` for ${what.key}`, what.host && ` on ${what.host}`, ". That ends ", when(until), "."];
  return h("div", "banner plain row apart", h("span", "", text), me.powers.includes("run") && h("button", { onclick: lift, "data-silence": JSON.stringify(what) }, "Lift"));
}

/** The fields that rules read come first. @type {(gauge: Gauge, id: string, events: CloudEvent[]) => Content} */
function plots(gauge, id, events) {
  const conditions = (gauge.spec.rule ?? []).filter((rule) => rule.from?.includes(id)).flatMap((rule) => rule.when ?? []);
  const isRead = (/** @type {string} */ path) => Number(conditions.some((it) => it.includes(`event.data${path}`)));
  const paths = [...new Set(events.slice(-20).flatMap((event) => figures(event.data).map(([path]) => path)))].sort((a, b) => isRead(b) - isRead(a));
  const varies = (/** @type {string} */ path) => new Set(events.map((event) => figures(event.data).find(([its]) => its === path)?.[1])).size > 1;
  const worthy = paths.filter((path, index) => index === 0 || isRead(path) || varies(path)).slice(0, PLOTS);
  return worthy.map((path) => card([id, h("span", "dim", ` ${path.slice(1)}`)], null, plot(events, path, thresholds(conditions, path))));
}

/** @type {(gauge: string, all: Operator[]) => Box[]} */
function operators(gauge, all) {
  const used = all.filter((it) => it.users.some((user) => user.startsWith(`${gauge}/`)));
  // Each comes straight after what it reads, so that edges stay short.
  /** @type {Operator[]} */
  const own = [];
  const place = (/** @type {Operator} */ it) => {
    if (own.includes(it) || used.some((input) => it.inputs.includes(input.id) && !own.includes(input))) return;
    own.push(it);
    used.filter((next) => next.inputs.includes(it.id)).forEach(place);
  };
  used.forEach(place);
  return own.map((it) => ({
    title: it.operator,
    note: [`${it.rate.toFixed(1)} events/s`, it.users.length > 1 && `shared by ${it.users.length}`, it.dropped + it.set_aside > 0 && `${it.dropped + it.set_aside} lost`].filter(Boolean).join(" · "),
    tone: it.dropped + it.set_aside > 0 ? "warn" : "plain",
    edges: own.flatMap((next, to) => (next.inputs.includes(it.id) ? [{ to, label: "", is_detour: false }] : [])),
  }));
}

/** @param {Visit} visit */
export async function gaugePage({ main, id, query, signal, me }) {
  const [host, head, body] = [query.get("host"), h("div", "stack"), h("div", "stack")];
  const chooser = filters(`gauges/${id}`, field("Host", h("input", { name: "host", value: host, placeholder: "all" })));
  /** A stream keeps only how it stands, so its past is what this page has seen. @type {Map<string, CloudEvent[]>} */
  const seen = new Map();
  const ofStream = async (/** @type {string} */ part) => {
    /** @type {{events: CloudEvent[]}} */
    const { events } = await ask("api/v1/subscriptions", { from: `${id}/${part}`, current: true });
    const known = seen.get(part) ?? [];
    const fresh = events.filter((it) => (!host || it.host === host) && !known.some((old) => old.id === it.id));
    return seen.set(part, [...known, ...fresh].slice(-SAMPLES)).get(part) ?? [];
  };
  const ofProbe = (/** @type {string} */ part) =>
    /** @type {Promise<{events: CloudEvent[]}>} */ (ask(`api/v1/events?${search({ type: `${id}.${part}`, host, limit: String(SAMPLES) })}`)).then((it) => it.events);
  await keepFresh(signal, 2000, async () => {
    const { gauges, unreachable } = await load();
    const gauge = gauges.find((it) => it.name === id);
    if (!gauge) return show(main, h("div", "card", empty(`There is no gauge ${id}`, "It may have been removed.")));
    const parts = [...(gauge.spec.probe ?? []).map((it) => ({ ...it, read: ofProbe })), ...(gauge.spec.stream ?? []).map((it) => ({ ...it, read: ofStream }))].slice(0, 8);
    const charts = await Promise.all(parts.map(async (it) => plots(gauge, it.id, await it.read(it.id).catch(() => []))));
    /** @type {{hosts: {host: string, nodes: Operator[]}[]}} */
    const graph = await ask("api/v1/graph");
    const richest = graph.hosts.filter((it) => !host || it.host === host).map((it) => ({ host: it.host, boxes: operators(id, it.nodes) })).sort((a, b) => b.boxes.length - a.boxes.length)[0];
    const problems = gauge.hosts.flatMap((here) => [...Object.entries(here.probes).flatMap(([probe, it]) => (it.unknown ? `probe ${probe} cannot run: ${it.unknown}` : [])), ...here.problems].map((why) => `${here.host}: ${why}`));
    show(head,
      h("div", "row apart", h("div", "row", h("h1", "", id), standing(gauge)), me.powers.includes("run") && h("button", { onclick: () => silence(gauge) }, "Silence")),
      h("p", "dim", "On ", h("code", "", gauge.on), `, which is ${count(gauge.hosts.length, "host")}. Applied by ${gauge.signer}, `, when(gauge.applied), "."),
      unanswered(unreachable), gauge.silences.map((it) => silenceBanner(it, me)), problems.slice(0, 3).map((why) => banner("warn", prose(clip(why, 500)))),
      h("div", "columns",
        card("Rules", null, gauge.spec.rule ? h("ul", "list", gauge.spec.rule.map((rule) => ruleItem(gauge, rule))) : empty("It has none", "Other gauges and subscribers read its events.")),
        card("Operators", richest && h("span", "dim", `on ${richest.host}`), richest?.boxes.length ? diagram("The operators", richest.boxes) : empty("None are running", ""))));
    show(body, charts.flat().length > 0 ? h("div", "columns", charts) : h("div", "card", empty("Nothing to plot", "Its probes and streams have given no numbers yet.")));
    show(main, head, chooser, body);
  });
}
