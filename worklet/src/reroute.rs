//! Changing a route in flight: the edits, who may make which, and how an outsider signs them.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wvm_types::{
    Document, Edit, Identity, Kind, Name, Problems, RunId, Selector, Several, Time, is_default, limits,
    text::{clip, hint},
};

use crate::{Plan, Run, Step, Target, flow};

const DEFAULT_EDITS: usize = 16;

/// A manifest's `[reroute]` table. Without one, nobody may edit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rerouting {
    #[serde(skip_serializing_if = "is_default")]
    by: Several<Editors>,
    /// The hosts that an edit may name.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Option<Selector>,
    /// The steps that may be removed, replaced or redirected.
    #[serde(skip_serializing_if = "is_default")]
    steps: Several<String>,
    /// The keys of the state that outsiders see, and those that they may set.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) read: Several<String>,
    #[serde(skip_serializing_if = "is_default")]
    write: Several<String>,
    /// The spare step that goes to each host with an interest.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) interest: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    max_edits: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
enum Editors {
    Junction,
    Role(Name),
    Operator(Name),
    App(Selector),
    Worklet(Name),
}

impl FromStr for Editors {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':').map(|(kind, name)| (kind.trim(), name.trim())) {
            None if text.trim() == "junction" => Ok(Self::Junction),
            Some(("role", name)) => name.parse().map(Self::Role),
            Some(("operator", name)) => name.parse().map(Self::Operator),
            Some(("app", hosts)) => hosts.parse().map(Self::App),
            Some(("worklet", name)) => name.parse().map(Self::Worklet),
            _ => Err(format!(
                "{:?} does not say who: write `junction`, `role:NAME`, `operator:NAME`, `app:HOSTS` or `worklet:NAME`",
                clip(text, 80)
            )),
        }
    }
}

impl fmt::Display for Editors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Junction => f.write_str("junction"),
            Self::Role(name) => write!(f, "role:{name}"),
            Self::Operator(name) => write!(f, "operator:{name}"),
            Self::App(hosts) => write!(f, "app:{hosts}"),
            Self::Worklet(name) => write!(f, "worklet:{name}"),
        }
    }
}

wvm_types::serde_as_text!(Editors, "who may edit, such as \"junction\" or \"role:oncall\"");

/// Who makes an edit. The host vouches for its application, and for a worklet that runs on it.
#[derive(Clone, Copy)]
pub enum Editor<'a> {
    Junction,
    Operator(&'a Identity),
    App(&'a Identity),
    Worklet(&'a Name, &'a Identity),
}

impl fmt::Display for Editor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Junction => f.write_str("its junctions"),
            Self::Operator(operator) => write!(f, "{operator}"),
            Self::App(host) => write!(f, "the application on {}", host.name),
            Self::Worklet(name, host) => write!(f, "worklet {name} on {}", host.name),
        }
    }
}

/// An edit in terms of places in a plan.
#[derive(Default)]
pub(crate) struct Alteration {
    /// The step that it acts on or goes before. Nothing stands for whichever comes next.
    pub place: Option<usize>,
    pub spare: Option<usize>,
    pub removes: bool,
}

impl Alteration {
    pub(crate) fn of(edit: &Edit, plan: &Plan) -> Result<Self, String> {
        let ids: Vec<String> = plan.steps.iter().map(|step| step.id.clone()).collect();
        let (main, spares) = ids.split_at(plan.main);
        let spare = |id: &String| match spares.iter().position(|spare| spare == id) {
            Some(index) => Ok(Some(plan.main + index)),
            None => Err(format!("the charter has no spare step `{}`: {}", clip(id, 80), hint(id, spares))),
        };
        let step = |id: &String| match plan.reroute.steps.contains(id) {
            true => flow::index_of(id, main).map(Some),
            false => Err(format!("step `{}` is not among the `steps` of the charter's [reroute]", clip(id, 80))),
        };
        let removable = |id: &String| {
            let place = step(id)?;
            let follows = |it: &&Step| matches!(it.target, Target::Step(led) if Some(led) == place);
            match plan.steps[..plan.main].iter().filter(follows).find(|it| !plan.reroute.steps.contains(&it.id)) {
                Some(follower) => Err(format!("step `{}` goes to the hosts of `{id}`, so that must stay", follower.id)),
                None if place.is_some_and(|place| plan.steps[place].max_passes.is_some()) => {
                    Err(format!("step `{id}` bounds a loop with `max_passes`, so it must stay"))
                }
                None => Ok(place),
            }
        };
        let before = |id: &String| {
            flow::index_of(id, main).or_else(|why| if id == flow::END { Ok(ids.len()) } else { Err(why) })
        };
        let (has_hosts, sets) = (!edit.on.is_empty(), !edit.set.is_empty());
        Ok(match (&edit.insert, &edit.remove, &edit.replace, &edit.redirect, &edit.before, &edit.with, sets) {
            (Some(id), None, None, None, place, None, false) => {
                Alteration { place: place.as_ref().map(before).transpose()?, spare: spare(id)?, removes: false }
            }
            (None, Some(id), None, None, None, None, false) if !has_hosts => {
                Alteration { place: removable(id)?, spare: None, removes: true }
            }
            (None, None, Some(id), None, None, Some(with), false) => {
                Alteration { place: removable(id)?, spare: spare(with)?, removes: true }
            }
            (None, None, None, Some(id), None, None, false) if has_hosts => {
                Alteration { place: step(id)?, spare: None, removes: false }
            }
            (None, None, None, None, None, None, true) if !has_hosts => Alteration::default(),
            _ => Err(
                "an edit is one of {insert, before?, on?}, {remove}, {replace, with, on?}, {redirect, on} and {set}",
            )?,
        })
    }
}

impl Rerouting {
    pub(crate) fn check(&self, (main, spares): (&[String], &[String]), problems: &mut Problems) {
        for id in self.steps.iter() {
            problems.take("reroute/steps", flow::index_of(id, main));
        }
        if let Some(id) = self.interest.as_ref().filter(|id| !spares.contains(id)) {
            problems
                .add("reroute/interest", format!("no [[spare]] is called `{}`: {}", clip(id, 80), hint(id, spares)));
        }
        let has_outsiders = self.by.iter().any(|who| *who != Editors::Junction);
        let is_unused = self.by.is_empty() && spares.iter().any(|id| Some(id) != self.interest.as_ref());
        let limit = format!("`max_edits` is from 1 to {}", limits::EDITS);
        let mistakes = [
            (is_unused, "spare/0/id", "nobody may insert a spare step: say who, with `by` under [reroute]"),
            (
                self.by.is_empty() && (!self.steps.is_empty() || self.max_edits.is_some()),
                "reroute",
                "say who may edit, with `by`",
            ),
            (
                !has_outsiders && self.read.len() + self.write.len() > 0,
                "reroute",
                "`read` and `write` are for outsiders, and `by` names none",
            ),
            (
                self.interest.is_some() && self.hosts.is_none(),
                "reroute/interest",
                "say whose interest counts, with `hosts`",
            ),
            (self.max_edits.is_some_and(|most| !(1..=limits::EDITS).contains(&most)), "reroute/max_edits", &limit),
        ];
        problems.add_if(mistakes);
    }

    pub(crate) fn admits(&self, editor: Editor<'_>) -> bool {
        self.by.iter().any(|allowed| match (allowed, editor) {
            (Editors::Junction, Editor::Junction) => true,
            (Editors::Role(role), Editor::Operator(who)) => who.roles.contains(role),
            (Editors::Operator(name), Editor::Operator(who)) => who.name == *name,
            (Editors::App(hosts), Editor::App(host)) => hosts.matches(host),
            (Editors::Worklet(allowed), Editor::Worklet(name, _)) => allowed == name,
            _ => false,
        })
    }

    pub(crate) fn reaches(&self, host: &Identity) -> bool {
        self.hosts.as_ref().is_some_and(|hosts| hosts.matches(host))
    }
}

impl Plan {
    /// Refuses edits that the charter does not allow, after `made` earlier ones. A host's labels are checked where it signs.
    pub(crate) fn check_edits(&self, editor: Editor<'_>, edits: &[Edit], made: usize) -> Result<(), String> {
        let (bounds, most) = (&self.reroute, self.reroute.max_edits.unwrap_or(DEFAULT_EDITS));
        if !bounds.admits(editor) {
            return Err(format!("the charter does not let {editor} edit the run: see `by` under [reroute]"));
        }
        if edits.is_empty() || made + edits.len() > most {
            return Err(format!("a run takes from 1 to {most} edits, its `max_edits`, and has had {made}"));
        }
        for edit in edits {
            Alteration::of(edit, self)?;
            if !edit.on.is_empty() && bounds.hosts.is_none() {
                return Err("the charter lets no edit name a host: see `hosts` under [reroute]".into());
            }
            if let Some(key) =
                edit.set.keys().find(|key| !bounds.write.contains(key) || matches!(editor, Editor::Junction))
            {
                return Err(format!(
                    "the charter does not let {editor} set `{}`: see `write` under [reroute]",
                    clip(key, 80)
                ));
            }
        }
        Ok(())
    }
}

/// The edits that one editor may make to a run as it stands. The lists hold the ids of steps.
#[derive(Serialize)]
pub struct OpenEdits {
    pub redirect: Vec<String>,
    /// These may also be replaced.
    pub remove: Vec<String>,
    pub spares: Vec<String>,
    /// The steps that a spare may go before.
    pub ahead: Vec<String>,
    /// The hosts that an edit may name.
    pub hosts: Option<Selector>,
}

impl Run {
    /// It gives `None` if this editor may make no edit to the route.
    pub fn edits_open_to(&self, editor: Editor<'_>) -> Option<OpenEdits> {
        let (plan, route) = (&self.plan, &self.route);
        let is_ahead = |place: &usize| route.unbegun(plan) == Some(*place) || route.lies_ahead(plan, *place);
        let id = |place: usize| plan.steps[place].id.clone();
        let ahead: Vec<String> = (0..plan.main).filter(is_ahead).map(id).collect();
        let allows = |edit: Edit| plan.check_edits(editor, &[edit], route.edits.made).is_ok();
        let standing =
            || (0..plan.main).filter(|place| is_ahead(place) && !route.edits.removed.contains(place)).map(id);
        let somewhere = || Several::from(vec![self.origin.clone()]);
        let open = OpenEdits {
            redirect: standing()
                .filter(|id| allows(Edit { redirect: Some(id.clone()), on: somewhere(), ..Edit::default() }))
                .collect(),
            remove: standing().filter(|id| allows(Edit { remove: Some(id.clone()), ..Edit::default() })).collect(),
            spares: (plan.main..plan.steps.len())
                .map(id)
                .filter(|id| allows(Edit { insert: Some(id.clone()), ..Edit::default() }))
                .collect(),
            hosts: plan.reroute.hosts.clone(),
            ahead,
        };
        let has_any = !(open.redirect.is_empty() && open.remove.is_empty() && open.spares.is_empty());
        (has_any && self.closed_to_edits().is_none()).then_some(open)
    }
}

/// An operator's edits to one run. They are made together or not at all.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Amendment {
    pub run: RunId,
    pub edits: Vec<Edit>,
    pub at: Time,
}

impl Document for Amendment {
    const PURPOSE: &str = "amendment";
    const SIGNED_BY: Kind = Kind::Operator;
}

/// The same from a host, for a worklet on it or else for its application.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostAmendment {
    pub amendment: Amendment,
    pub worklet: Option<Name>,
}

impl Document for HostAmendment {
    const PURPOSE: &str = "host's amendment";
    const SIGNED_BY: Kind = Kind::Host;
}
