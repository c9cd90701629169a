// Signs in, keeps an eye on the fleet's condition, and shows the page that the link names.

import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { ask, reason, Refusal, usePolled } from "./api.js";
import { h, mount } from "./dom.js";
import { EventsPage } from "./events.js";
import { Dialog } from "./forms.js";
import { GaugePage, GaugesPage } from "./gauges.js";
import { IncidentPage, IncidentsPage } from "./incidents.js";
import { LaunchPage } from "./launch.js";
import { NamesPage } from "./names.js";
import { OverviewPage } from "./overview.js";
import { banner, clock, empty, facts, loaded, prose } from "./parts.js";
import { RunPage } from "./run.js";
import { RunsPage } from "./runs.js";

/** @typedef {(visit: Visit) => Content} Page */
/** @type {{path: string, title: string, all: Page, one?: Page}[]} */
const PAGES = [
  { path: "", title: "Overview", all: OverviewPage },
  { path: "incidents", title: "Incidents", all: IncidentsPage, one: IncidentPage },
  { path: "runs", title: "Runs", all: RunsPage, one: RunPage },
  { path: "gauges", title: "Gauges", all: GaugesPage, one: GaugePage },
  { path: "events", title: "Events", all: EventsPage },
  { path: "names", title: "Names", all: NamesPage },
  { path: "launch", title: "Launch", all: LaunchPage },
];
/** @type {[string, string][]} */
const KEYS = [
  [`1 to ${PAGES.length}`, "Go to a page"],
  ["/", "Go to the page's first field"],
  ["t", "Light or dark"],
  ["?", "These keys"],
];
/** @type {DialogSpec} */
const KEYS_DIALOG = { title: "Keys", content: facts(KEYS), verb: "OK", send: async () => {} };
const TICK = 1000;
/** How long the fleet's condition may be overdue before the page says that it does not know. */
const OVERDUE = 3000;
const NOTICE_SHOWN = 6000;

async function signIn() {
  const token = /^#token=(\w+)$/.exec(location.hash)?.[1];
  if (!token) return;
  history.replaceState(null, "", localStorage.getItem("wanted") ?? "#/");
  localStorage.removeItem("wanted");
  // A link that has been used leaves this browser as it was.
  const given = await /** @type {Promise<{session: string}>} */ (ask("session", { token })).catch(() => null);
  if (given) localStorage.setItem("session", given.session);
}

/** @type {(theme: string | null) => void} */
function setTheme(theme) {
  if (!theme) return;
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
}

function flipTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? preferred) === "dark" ? "light" : "dark");
}

/** @type {(event: KeyboardEvent, showKeys: () => void) => void} */
function obeyKey(event, showKeys) {
  const isTyping = event.target instanceof Element && event.target.closest("input, select, textarea, dialog");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const page = PAGES[Number(event.key) - 1];
  if (page) location.hash = `#/${page.path}`;
  else if (event.key === "/") document.querySelector("main")?.querySelector("input")?.focus();
  else if (event.key === "t") flipTheme();
  else if (event.key === "?") showKeys();
  else return;
  event.preventDefault();
}

/** The table of hosts is sent each time, so a large fleet is asked less often. @type {(overview: Overview | undefined) => number} */
const overviewPause = (overview) => 1000 + 2 * (overview?.hosts.length ?? 0);

/** The fleet's condition, with an error if that is overdue. It draws the page again at each tick, so that times move. */
function useFleet() {
  /** @type {Polled<Overview>} */
  const fleet = usePolled(() => ask("api/overview", undefined, AbortSignal.timeout(4 * OVERDUE)), overviewPause);
  const [, setTick] = useState(0);
  useEffect(() => {
    const timer = setInterval(() => setTick(Date.now()), TICK);
    return () => clearInterval(timer);
  }, []);
  const isOverdue = fleet.at !== undefined && Date.now() > fleet.at + overviewPause(fleet.data) + OVERDUE;
  return isOverdue && !fleet.error ? { ...fleet, error: "Nothing has answered since." } : fleet;
}

/** What came of the latest order. It stays until it is dismissed, unless all went well. @param {{result: OrderResult, dismiss: () => void}} props */
function Notice({ result, dismiss }) {
  const isPlain = result.fate === "made" && result.warnings.length === 0;
  useEffect(() => {
    const timer = isPlain ? setTimeout(dismiss, NOTICE_SHOWN) : undefined;
    return () => clearTimeout(timer);
  }, [result]);
  const warnings = result.warnings.map((warning) => h("p", "", h("strong", "", "Note: "), prose(warning)));
  return h(
    "div",
    `banner row apart ${isPlain ? "good" : "warn"}`,
    h("div", "", h("p", "", prose(result.text)), warnings),
    h("button", { onClick: dismiss }, "Dismiss"),
  );
}

/** One showing of a page. Its dialog ends with it. @param {Omit<Visit, "open"> & {page?: Page}} props */
function Showing({ page, ...visit }) {
  const [dialog, open] = useState(/** @type {DialogSpec | null} */ (null));
  useEffect(() => {
    scrollTo(0, 0);
    document.querySelector("main")?.focus({ preventScroll: true });
    const onKey = (/** @type {KeyboardEvent} */ event) => obeyKey(event, () => open(KEYS_DIALOG));
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, []);
  const content = page ? mount(page, { ...visit, open }) : empty("There is no such page", "Choose one above.");
  return [h("main", { tabindex: -1 }, content), dialog && mount(Dialog, { ...dialog, close: () => open(null) })];
}

/** @type {(path: string | undefined, me: Me | undefined, needCount: number) => View} */
function header(path, me, needCount) {
  const links = PAGES.map((page) =>
    h(
      "a",
      { href: `#/${page.path}`, "aria-current": page.path === path ? "page" : undefined },
      page.title,
      page.path === "" && needCount > 0 && h("span", { class: "tally", title: "Things that need you" }, needCount),
    ),
  );
  const showKeys = () => dispatchEvent(new KeyboardEvent("keydown", { key: "?" }));
  return h(
    "header",
    "top",
    h("a", { class: "brand", href: "#/" }, h("img", { src: "icon.svg", alt: "", width: 22, height: 22 }), "Worklet VM"),
    h("nav", { "aria-label": "Pages" }, links),
    h(
      "div",
      "who",
      me && h("span", { title: `Roles: ${me.roles.join(", ")}` }, me.name),
      h("button", { onClick: flipTheme }, "Theme"),
      h("button", { class: "keys", onClick: showKeys }, "Keys"),
    ),
  );
}

/** @param {{hash: string}} props */
function App({ hash }) {
  /** @type {Polled<Me>} */
  const me = usePolled(
    () => ask("api/me"),
    (known) => (known ? Infinity : OVERDUE),
  );
  const fleet = useFleet();
  const [result, tell] = useState(/** @type {OrderResult | null} */ (null));
  const link = new URL(hash.slice(1) || "/", location.origin);
  const [, path, id = ""] = link.pathname.split("/");
  const pages = PAGES.find((page) => page.path === path);
  const needCount = fleet.data?.need_count ?? 0;
  document.title = `${needCount > 0 ? `(${needCount}) ` : ""}${id || pages?.title || "Not found"} · Worklet VM`;

  if (fleet.error instanceof Refusal && fleet.error.status === 401) {
    localStorage.setItem("wanted", hash || "#/");
    const advice = "Open the link that `wvm console` has printed. Each link works once.";
    return [header(path, undefined, 0), h("main", "", h("div", "card", empty("You are not signed in", advice)))];
  }
  const silence = fleet.at !== undefined &&
    Boolean(fleet.error) && [
      h("strong", "", "No word from the fleet since ", clock(fleet.at), ". "),
      prose(reason(fleet.error)),
    ];
  const visit = { id, query: link.searchParams, fleet, tell, pause: fleet.data?.pause_ms ?? OVERDUE };
  const page = id ? pages?.one : pages?.all;
  // A page asks at a pace that depends on the size of the fleet, so it waits for the first word of that.
  const ready = fleet.data || fleet.error ? me : {};
  return [
    header(path, me.data, needCount),
    h("div", { id: "offline", role: "alert" }, silence && banner("bad", silence)),
    loaded({ data: ready.data, error: ready.data ? undefined : ready.error }, (me) =>
      mount(Showing, { ...visit, me, page, key: hash }),
    ),
    h("div", { id: "notice", role: "status" }, result && mount(Notice, { result, dismiss: () => tell(null) })),
  ];
}

async function show() {
  await signIn();
  const app = mount(App, { hash: location.hash, key: localStorage.getItem("session") ?? "" });
  render(app, /** @type {HTMLElement} */ (document.getElementById("app")));
}

addEventListener("hashchange", show);
setTheme(localStorage.getItem("theme"));
show();
