//! The routes for operators. `docs/api.md` describes them.

use http::Method;
use wvm_incidents::Incident;
use wvm_types::{
    Event,
    Power::{Administer, Approve, Run, View},
    Signed,
};
use wvm_worklet::Report;

use crate::{
    Audience::{Invitations, Members, Operators},
    *,
};

pub const RUNS: Route<PageQuery, (), Runs> = Route::new(Method::GET, "/v1/runs", Operators(View));
pub const RUN: Route<RunQuery, (), Report> = Route::new(Method::GET, "/v1/runs/{id}", Operators(View));
pub const LAUNCH: Route<RunQuery, Signed, Report> = Route::new(Method::POST, "/v1/runs", Operators(Run));
pub const DECIDE: Route<(), Signed, ()> = Route::new(Method::POST, "/v1/decisions", Operators(Approve));
pub const CANCEL: Route<(), Signed, Ordered> = Route::new(Method::POST, "/v1/cancellations", Operators(Run));
pub const RESOLVE: Route<(), Signed, Ordered> = Route::new(Method::POST, "/v1/resolutions", Operators(Run));
pub const AMEND: Route<WaitQuery, Signed, Amended> = Route::new(Method::POST, "/v1/amendments", Operators(Run));

pub const RESIDENTS: Route<ResidentQuery, (), Residents> = Route::new(Method::GET, "/v1/residents", Operators(View));
pub const RESIDENTS_HERE: Route<ResidentQuery, (), Vec<Resident>> =
    Route::new(Method::GET, "/v1/residents/here", Operators(View));
pub const ORDER_RESIDENT: Route<(), Signed, Resident> = Route::new(Method::POST, "/v1/residents", Operators(Run));
pub const CHECKPOINT: Route<(), (), Binary> = Route::new(Method::GET, "/v1/checkpoints/{id}", Operators(Run));
pub const PLACE_RESIDENT: Route<(), Binary, Placed> = Route::new(Method::POST, "/v1/summonses", Operators(Run));
pub const DRAIN: Route<(), Drain, Drain> = Route::new(Method::POST, "/v1/drain", Operators(Run));
pub const SEND: Route<(), Message, Sent> = Route::new(Method::POST, "/v1/messages", Operators(Run));
pub const NAMES: Route<NameQuery, (), Listed> = Route::new(Method::GET, "/v1/names", Operators(View));
pub const BIND: Route<(), Vec<Signed>, Spread> = Route::new(Method::POST, "/v1/names", Operators(Run));

pub const GAUGES: Route<(), (), Gauges> = Route::new(Method::GET, "/v1/gauges", Operators(View));
pub const APPLY: Route<(), Signed, Applied> = Route::new(Method::POST, "/v1/gauges", Operators(Run));
pub const GRAPH: Route<(), (), ByHost<HostGraph>> = Route::new(Method::GET, "/v1/graph", Operators(View));
pub const SAMPLE: Route<(), Sample, ByHost<Sampled>> = Route::new(Method::POST, "/v1/samples", Operators(Run));
pub const EVENTS: Route<EventQuery, (), Events> = Route::new(Method::GET, "/v1/events", Operators(View));
pub const EMIT: Route<(), Emit, Event> = Route::new(Method::POST, "/v1/events", Operators(Run));
pub const SUBSCRIBE: Route<(), Subscribe, Delivery> = Route::new(Method::POST, "/v1/subscriptions", Operators(View));
pub const COLLECT: Route<WaitQuery, (), Delivery> = Route::new(Method::GET, "/v1/subscriptions/{id}", Operators(View));
pub const SCHEMAS: Route<(), (), Schemas> = Route::new(Method::GET, "/v1/schemas", Operators(View));
pub const PUBLISH_SCHEMA: Route<(), Signed, Applied> = Route::new(Method::POST, "/v1/schemas", Operators(Run));
pub const DEAD_LETTERS: Route<EventQuery, (), DeadLetters> =
    Route::new(Method::GET, "/v1/dead-letters", Operators(View));
pub const REPLAY: Route<(), EventQuery, ByHost<Replayed>> = Route::new(Method::POST, "/v1/replays", Operators(Run));

pub const INCIDENTS: Route<IncidentQuery, (), Incidents> = Route::new(Method::GET, "/v1/incidents", Operators(View));
pub const INCIDENT: Route<(), (), Incident> = Route::new(Method::GET, "/v1/incidents/{id}", Operators(View));
pub const ACKNOWLEDGE: Route<(), Acknowledgement, Incident> =
    Route::new(Method::POST, "/v1/incidents/{id}/acknowledgements", Operators(Run));

pub const HOSTS: Route<(), (), Hosts> = Route::new(Method::GET, "/v1/hosts", Operators(View));
pub const HEALTH: Route<(), (), ByHost<Health>> = Route::new(Method::GET, "/v1/health", Operators(View));
pub const HEALTH_HERE: Route<(), (), Health> = Route::new(Method::GET, "/v1/health/here", Operators(View));
pub const AUDIT: Route<AuditQuery, (), Audit> = Route::new(Method::GET, "/v1/audit", Operators(View));
pub const DIRECTIVES: Route<(), (), Directives> = Route::new(Method::GET, "/v1/decrees", Operators(View));
pub const ISSUE_DIRECTIVE: Route<(), Signed, Applied> = Route::new(Method::POST, "/v1/decrees", Operators(Run));
pub const INVITE: Route<(), Invite, Invited> = Route::new(Method::POST, "/v1/invitations", Operators(Administer));
pub const INVITE_MANY: Route<(), InviteMany, Invited> = Route::new(Method::POST, "/v1/tokens", Operators(Administer));
pub const TOKENS: Route<(), (), Tokens> = Route::new(Method::GET, "/v1/tokens", Operators(Administer));
pub const WITHDRAW_TOKEN: Route<(), (), Token> = Route::new(Method::DELETE, "/v1/tokens/{id}", Operators(Administer));
pub const RELABEL: Route<(), Relabel, Relabelled> = Route::new(Method::POST, "/v1/labels", Operators(Administer));
pub const GRANTS: Route<(), GrantQuestion, ByHost<HostGrants>> =
    Route::new(Method::POST, "/v1/grants", Operators(View));
pub const APPLIED: Route<(), (), AppliedDocuments> = Route::new(Method::GET, "/v1/applied", Operators(View));
pub const JOIN: Route<(), Join, Joined> = Route::new(Method::POST, "/v1/join", Invitations);
pub const RENEW: Route<(), (), Renewed> = Route::new(Method::POST, "/v1/renewals", Members);
pub const MODULES: Route<(), (), Modules> = Route::new(Method::GET, "/v1/modules", Operators(View));
pub const TEND_MODULES: Route<(), Tend, ByHost<Tended>> = Route::new(Method::POST, "/v1/modules", Operators(Run));
pub const MODULE: Route<ModuleQuery, (), Binary> = Route::new(Method::GET, "/v1/modules/{digest}", Members);
pub const UPLOAD_MODULE: Route<(), Binary, Empty> = Route::new(Method::PUT, "/v1/modules/{digest}", Operators(Run));

/// Any holder of a certificate may ask, even one who has been revoked.
pub const PING: Request<Empty> = Route::new(Method::GET, "/v1/ping", Members);
