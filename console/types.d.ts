// As much of the API's JSON as the console reads. `wvm generate openapi` has the whole.

type Json = null | boolean | number | string | Json[] | Fields;
type Fields = { [key: string]: Json };
type Content = Node | string | number | false | null | undefined | Content[];
type Tone = "good" | "warn" | "bad" | "busy" | "plain";

/** One showing of a page. Its signal says when the next has begun. */
type Visit = { main: HTMLElement; id: string; query: URLSearchParams; signal: AbortSignal; me: Me };
type Me = { name: string; roles: string[]; powers: string[] };

type Host = { name: string; address: string; alive: boolean; draining: boolean; labels: Record<string, string> };
type CloudEvent = { id: string; type: string; source: string; time: string; host: string; data: Json };
type Decree = { freeze?: { host: string | null; reason: string | null }; by: string; at: string };
type Call = { capability: string; effect: string | null; result: string; count: number };
type Hop = {
  step: string; host: string | null; outcome: string; output: Json; error: string | null; undo?: boolean; errand?: string;
  started: string; ended: string; attempts: number; calls?: Call[]; logs?: string[]; notes?: string[]; children?: string[];
  state_changes?: Record<string, string | null>;
};
type Run = {
  id: string; name: string; status: string; error: string | null; dry_run: boolean; signer: string; origin: string;
  parent: string | null; launched: string; ended: string | null; expires: string; custodian: string | null; step: string | null;
  waiting_for: string | null; params: Fields; state: Fields; trail: Hop[];
  cause: { gauge: string; rule: string; key: string; event: CloudEvent; events: CloudEvent[] } | null;
  remains_changed: { step: string; host: string; changes: string[]; why: string }[];
  not_run: { step: string; hosts: string[] }[];
};
type Runs = { runs: Run[]; unreachable: string[]; next: string | null };
type Param = { type: string; description?: string; default?: Json; one_of?: Json[]; pattern?: string; min?: number; max?: number; within?: string };
type Stop = { id: string; on: string; approval: string | null; spare: boolean; edges: { to: number; label: string; is_detour: boolean }[] };
type RunPage = {
  report: Run; route: Stop[]; receipts: { digest: string; by: string | null }[]; reroute: { by?: string[] };
  approval: { role: string; message?: string; input?: Record<string, Param> } | null;
};
type Offer = { path: string; name?: string; description?: string | null; params?: Record<string, Param>; steps?: number; error?: string };

type RuleState = {
  tripped: number; tripped_keys: string[]; exhausted: number; breaker_open: boolean; budget: string; spent: number;
  dispatched: number; shadow: boolean; last_run: string | null; error: string | null;
};
type Silence = { gauge: string; part: string | null; host: string | null; key: string | null; until: string };
type RuleSpec = { id: string; from?: string[]; when?: string; for?: string; dispatch?: string };
type Gauge = {
  name: string; on: string; signer: string; applied: string; silences: Silence[];
  spec: { probe?: { id: string; call?: string; run?: string }[]; stream?: { id: string }[]; rule?: RuleSpec[] };
  hosts: { host: string; probes: Record<string, { unknown: string | null }>; rules: Record<string, RuleState>; problems: string[] }[];
};
type Operator = { id: string; operator: string; inputs: string[]; users: string[]; rate: number; dropped: number; set_aside: number };
type Named = { name: string; kind: string; host: string | null; down?: boolean; target?: string; error?: string; attributes: Record<string, string> };
type Box = { title: string; note: string; tone: Tone; edges: { to: number; label: string; is_detour: boolean }[] };
