// As much of the JSON as the page reads. `wvm/src/console` and `wvm generate openapi` have the whole.

interface JSON {
  rawJSON(text: string): object;
}
type Json = null | boolean | number | string | Json[] | Fields;
type Fields = { [key: string]: Json };

type View = import("preact").VNode<any>;
type Content = import("preact").ComponentChildren;
type Tone = "good" | "warn" | "bad" | "busy" | "plain";
type Badge = { text: string; tone: Tone };

/** What was last loaded and when, and why the latest try failed if it did. */
type Polled<T> = { data?: T; at?: number; error?: unknown };
type OrderResult = { fate: "made" | "refused" | "pending"; text: string; warnings: string[] };
type DialogSpec = {
  title: string;
  content: Content;
  verb: string;
  send: (values: Record<string, string>) => Promise<void>;
};
type Me = { name: string; roles: string[]; powers: string[] };
/** What every page is given. `pause` is the time to leave between questions that go to every host. */
type Visit = {
  id: string;
  query: URLSearchParams;
  me: Me;
  fleet: Polled<Overview>;
  pause: number;
  open: (dialog: DialogSpec) => void;
  tell: (result: OrderResult) => void;
};

type HostLine = { name: string; labels: Record<string, string>; state: Badge; answers: boolean };
type Activity = {
  as_of: string;
  gauges: number;
  latest: RunLine[];
  unfinished: RunLine[];
  has_more_unfinished: boolean;
};
type Overview = {
  headline: Badge;
  open_count: number;
  need_count: number;
  needs: IncidentLine[];
  runs_in_doubt: RunLine[];
  broken_count: number;
  broken: IncidentLine[];
  doubts: string[];
  gap_count: number;
  gaps: { gauge: string | null; text: string }[];
  hosts: HostLine[];
  activity: Activity | null;
  pause_ms: number;
};

type IncidentLine = {
  id: string;
  summary: string;
  badge: Badge;
  hosts: string[];
  opened: string;
  closed: string | null;
  note: string | null;
};
type IncidentSummary = {
  count: number;
  open: number;
  needing_person: number;
  repaired_alone: number;
  median_ms_to_repair: number | null;
};
type IncidentList = {
  incidents: IncidentLine[];
  unreachable: string[];
  unrecorded: string[];
  next: string | null;
  summary: IncidentSummary;
};
type Need = { text: string; command: string; run: string | null };
type Incident = {
  id: string;
  summary: string;
  hosts: string[];
  opened: string;
  closed: string | null;
  needs_person: boolean;
  needs: Need[];
  gauge: string | null;
  rule: string | null;
  key: string | null;
  runs: string[];
  ms_to_notice: number | null;
  ms_to_repair: number | null;
  timeline: { at: string; host: string; kind: string; text: string; sample?: Json }[];
};

type CloudEvent = { id: string; type: string; source: string; time: string; host: string; data: Json };
type Call = { capability: string; effect: string | null; result: string; count: number };
type Hop = {
  step: string;
  host: string | null;
  outcome: string;
  output: Json;
  error: string | null;
  undo?: boolean;
  errand?: string;
  started: string;
  ended: string;
  attempts: number;
  calls?: Call[];
  logs?: string[];
  notes?: string[];
  children?: string[];
  state_changes?: Record<string, string | null>;
};
type Run = {
  id: string;
  name: string;
  status: string;
  error: string | null;
  dry_run: boolean;
  signer: string;
  origin: string;
  parent: string | null;
  launched: string;
  ended: string | null;
  expires: string;
  custodian: string | null;
  step: string | null;
  waiting_for: string | null;
  params: Fields;
  state: Fields;
  output?: unknown;
  trail: Hop[];
  witnesses?: string[];
  rerun?: { of: string; from: string };
  cause: { gauge: string; rule: string; event: CloudEvent; events: CloudEvent[] } | null;
  remains_changed: { step: string; host: string; changes: string[]; why: string }[];
  not_run: { step: string; hosts: string[] }[];
};
type RunLine = {
  id: string;
  name: string;
  badge: Badge;
  dry_run: boolean;
  launched: string;
  ended: string | null;
  note: string;
  stop_count: number;
  stops: string[];
};
type RunList = { runs: RunLine[]; unreachable: string[]; next: string | null };
type Field = { name: string; value: string | null; choices: string[] | null; hint: string };
type Entry = { digest: string; signer: string | null; edits: string[] };
type Reroute = {
  redirect: string[];
  remove: string[];
  spares: string[];
  ahead: string[];
  hosts: string | null;
  targets: string[];
};
type Edge = { to: number; label: string; is_detour: boolean };
type Box = { title: string; lines: Badge[]; tone: Tone; edges: Edge[] };
type RunView = {
  report: Run;
  badge: Badge;
  entries: Entry[];
  route: Box[];
  reroute: Reroute | null;
  steps: string[];
  question: { point: string; on: string; fields: Field[]; refusal: string | null } | null;
};
type Offer = {
  path: string;
  name?: string;
  description?: string | null;
  fields?: Field[];
  steps?: number;
  error?: string;
};

type GaugeLine = {
  name: string;
  on: string;
  host_count: number;
  badges: Badge[];
  fired: number;
  signer: string;
  applied: string;
  active_probes: string[];
};
type GaugeList = { gauges: GaugeLine[]; unreachable: string[] };
type RuleLine = {
  spec: { id: string; from?: string | string[]; when?: string; for?: string; dispatch?: string };
  badges: Badge[];
  budget: string | null;
  spent: number;
  share: number;
  last_run: string | null;
  error: string | null;
  is_by_host: boolean;
  keys: Record<string, string>;
};
type SilenceLine = {
  text: string;
  switch: { gauge: string; part: string | null; host: string | null; key: string | null };
};
type GaugeView = GaugeLine & {
  spec: { probe?: { id: string }[]; stream?: { id: string }[] };
  hosts: string[];
  rules: RuleLine[];
  silences: SilenceLine[];
  problem_count: number;
  problems: string[];
  incident_count: number;
  incidents: IncidentLine[];
  unreachable: string[];
};
/** The events of a probe or a stream, by series and in the order of their times. */
type Samples = Map<string, CloudEvent[]>;
type Operator = {
  id: string;
  operator: string;
  inputs: string[];
  users: string[];
  rate: number;
  dropped: number;
  set_aside: number;
};
type Named = {
  name: string;
  kind: string;
  host: string | null;
  down?: boolean;
  target?: string;
  resident?: string;
  error?: string;
  attributes: Record<string, string>;
};
