//! The route functions of programs on this host: asking one what comes next, and holding a trail against it.
//!
//! A replay from the beginning at every hop would be quadratic over a route, so the functions of recent runs are kept
//! suspended. That is only a cache: a function that is not there, or has seen another trail, is started again.

use std::{num::NonZeroUsize, pin::pin, sync::Arc, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use wvm_types::{Digest, Name, RunId, limits};
use wvm_worklet::{ProgramClaim, Reason, Replayed, Run, Unproven, custody::Input};

use super::{HeldRun, NotTaken, RunManager, handover::AWAIT_MODULES};
use crate::{Bug, Env, Modules, program::Replay};

/// How long a suspended function is kept for its run to come back.
const KEEP_SUSPENDED: Duration = Duration::from_secs(30);
/// How long the end of a step may stay uncommitted while the route function computes.
const COMMIT_WITHIN: Duration = Duration::from_millis(50);
const PROOFS_KEPT: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");
const SUSPENDED: NonZeroUsize = NonZeroUsize::new(limits::ROUTES_SUSPENDED).expect("not zero");
/// How many of the latest hops are asked for a module before the origin is.
const HOPS_ASKED: usize = 8;

pub(super) struct Programs {
    env: Arc<Env>,
    modules: Arc<Modules>,
    running: Semaphore,
    suspended: Arc<Mutex<Suspended>>,
    /// The digests of the trails that have been borne out, each up to an entry of its route function.
    proven: Mutex<LruCache<Digest, ()>>,
}

struct Suspended {
    /// Each with the time at which it is dropped.
    replays: LruCache<RunId, (Replay, Instant)>,
    /// Whether a task is there to drop them.
    is_swept: bool,
}

fn likely_holders(run: &Run) -> Vec<Name> {
    run.hops().take(HOPS_ASKED).chain([&run.origin]).cloned().collect()
}

impl Programs {
    pub fn new(env: Arc<Env>, modules: Arc<Modules>) -> Self {
        Self {
            env,
            modules,
            running: Semaphore::new(limits::ROUTES_RUNNING),
            suspended: Arc::new(Mutex::new(Suspended { replays: LruCache::sparse(SUSPENDED), is_swept: false })),
            proven: Mutex::new(LruCache::sparse(PROOFS_KEPT)),
        }
    }

    /// The programs of a run and of its ancestors whose trails this host has yet to replay.
    fn unproven<'a>(&'a self, run: &'a Run) -> impl Iterator<Item = (&'a Run, ProgramClaim)> {
        let programs = run.programs().filter(|_| !self.env.has(Bug::NoReplay));
        let claims = programs.filter_map(|program| Some((program, program.program_claim()?)));
        claims.filter(|(_, claim)| self.proven.lock().get(&claim.head).is_none())
    }

    /// Refuses a run that has come where it stands by a step that a route function did not ask for.
    pub async fn check(&self, run: &Run) -> Result<(), Unproven> {
        for (program, claim) in Vec::from_iter(self.unproven(run)) {
            self.follow(program, Some(claim.turn)).await?;
            self.proven.lock().put(claim.head, ());
        }
        Ok(())
    }

    async fn start(&self, run: &Run, fuel: u64) -> Result<Replay, Unproven> {
        let holders = likely_holders(run);
        Replay::start(run, fuel, |digest| self.modules.load(digest, &holders)).await
    }

    /// See [`Replay::follow`].
    async fn follow(&self, run: &Run, until: Option<usize>) -> Result<Replayed, Unproven> {
        let kept = self.suspended.lock().replays.pop(&run.id);
        let mut replay = match kept {
            Some((replay, _)) if replay.fits(run, until) => replay,
            _ => self.start(run, limits::ROUTE_FUEL).await?,
        };
        let _permit = self.running.acquire().await;
        let Ok(replayed) = replay.follow(run, until).await else {
            // The hosts that asked before may count fuel more leniently than this one.
            return self.start(run, limits::ROUTE_FUEL_TO_CHECK).await?.follow(run, until).await;
        };
        if replay.is_suspended() {
            self.keep(run.id, replay);
        }
        Ok(replayed)
    }

    fn keep(&self, id: RunId, replay: Replay) {
        let mut suspended = self.suspended.lock();
        suspended.replays.push(id, (replay, Instant::now() + KEEP_SUSPENDED));
        if !std::mem::replace(&mut suspended.is_swept, true) {
            self.env.spawn("dropping idle route functions", sweep(self.suspended.clone()));
        }
    }
}

async fn sweep(suspended: Arc<Mutex<Suspended>>) {
    loop {
        tokio::time::sleep(KEEP_SUSPENDED / 2).await;
        let Suspended { replays, is_swept } = &mut *suspended.lock();
        replays.retain(|_, (_, until)| *until > Instant::now());
        if replays.is_empty() {
            *is_swept = false;
            return;
        }
    }
}

impl RunManager {
    /// Checks the programs of a run that another host has sent. If one must be compiled for long, the sender asks again.
    pub(super) async fn check_programs(&self, run: &Run) -> Result<(), NotTaken> {
        let inputs = self.programs.unproven(run).filter_map(|(program, _)| program.program_input().ok());
        let cold = Vec::from_iter(inputs.map(|input| input.module).filter(|module| !self.modules.is_ready(module)));
        if !cold.is_empty() {
            let modules = self.modules.clone();
            let holders = likely_holders(run);
            let compiled =
                self.env.run_apart("compiling a program", async move { modules.prefetch(&cold, &holders).await });
            let compiling = |_| NotTaken::Fetching("it is still compiling the program".into());
            timeout(AWAIT_MODULES, compiled).await.map_err(compiling)??;
        }
        Box::pin(self.programs.check(run)).await.map_err(|unproven| match unproven {
            Unproven::Forged(why) => Reason::Unauthorized.because(why).into(),
            // A report cannot be sent anywhere else, so its sender is to try again.
            Unproven::NoModule(why) if run.verdict().is_some() => NotTaken::Busy(why),
            Unproven::NoModule(why) => Reason::Module.because(why).into(),
        })
    }
}

impl HeldRun {
    pub(super) async fn ask_program(&self) -> Input {
        let mut asking = pin!(self.manager.programs.follow(self.run(), None));
        Input::Replayed(match timeout(COMMIT_WITHIN, &mut asking).await {
            Ok(replayed) => replayed,
            Err(_) => tokio::join!(biased; asking, self.commit(None)).0,
        })
    }
}
