// Signs in, and shows the page that the link names.

import { ask, pause, reason, Refusal } from "./api.js";
import { h, part, show } from "./dom.js";
import { eventsPage } from "./events.js";
import { gaugePage, gaugesPage } from "./gauges.js";
import { launchPage } from "./launch.js";
import { namesPage } from "./names.js";
import { overviewPage } from "./overview.js";
import { banner, dialog, empty, facts, prose } from "./parts.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";

/** @typedef {(visit: Visit) => Promise<void>} Page */
/** @type {{path: string, title: string, all: Page, one?: Page}[]} */
const PAGES = [
  { path: "", title: "Overview", all: overviewPage },
  { path: "runs", title: "Runs", all: runsPage, one: runPage },
  { path: "gauges", title: "Gauges", all: gaugesPage, one: gaugePage },
  { path: "events", title: "Events", all: eventsPage },
  { path: "names", title: "Names", all: namesPage },
  { path: "launch", title: "Launch", all: launchPage },
];
const RETRY = 5000;

let leaving = new AbortController();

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
  const now = document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  setTheme(now === "dark" ? "light" : "dark");
}

function showKeys() {
  /** @type {[string, string][]} */
  const keys = [["1 to 6", "Go to a page"], ["/", "Go to the page's first field"], ["t", "Light or dark"], ["?", "These keys"]];
  dialog("Keys", facts(keys), "OK", async () => "");
}

async function visit() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  await signIn();
  const link = new URL(location.hash.slice(1) || "/", location.origin);
  const [, path, id = ""] = link.pathname.split("/");
  const page = PAGES.find((it) => it.path === path);
  // Each visit has an element of its own, so that an answer which comes late draws nowhere.
  const main = h("main", { tabindex: -1 }, h("p", "empty", "Loading…"));
  part("main").replaceWith(main);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  [document.title, part("#offline").hidden] = [`${id || page?.title || "Not found"} · Worklet VM`, true];
  show(part("nav"), PAGES.map((it) => h("a", { href: `#/${it.path}`, "aria-current": it === page && "page" }, it.title)));
  try {
    /** @type {Me} */
    const me = await ask("api/me");
    const buttons = [h("button", { onclick: flipTheme }, "Theme"), h("button", { class: "keys", onclick: showKeys }, "Keys")];
    show(part(".who"), h("span", { title: `Roles: ${me.roles.join(", ")}` }, me.name), buttons);
    const draw = id ? page?.one : page?.all;
    await (draw ? draw({ main, id, query: link.searchParams, signal, me }) : show(main, empty("There is no such page", "Choose one above.")));
  } catch (error) {
    const status = error instanceof Refusal ? error.status : 400;
    if (status === 401) {
      localStorage.setItem("wanted", location.hash || "#/");
      return show(main, h("div", "card", empty("You are not signed in", "Open the link that `wvm console` has printed. Each link works once.")));
    }
    const isPassing = status === 0 || status >= 500;
    show(main, banner("bad", h("strong", "", isPassing ? "The fleet cannot be reached. Trying again…\n" : "This cannot be shown\n"), prose(reason(error))));
    if (isPassing) pause(RETRY).then(() => (signal.aborted ? undefined : visit()));
  }
}

addEventListener("hashchange", visit);
addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof Element && event.target.closest("input, select, dialog");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const page = PAGES[Number(event.key) - 1];
  if (page) location.hash = `#/${page.path}`;
  else if (event.key === "/") part("main :is(input, select)")?.focus();
  else if (event.key === "t") flipTheme();
  else if (event.key === "?") showKeys();
  else return;
  event.preventDefault();
});
setTheme(localStorage.getItem("theme"));
visit();
