//! Runs all the tasks of a fleet on one thread, in an order that depends only on a seed.
//!
//! Tokio keeps the time, and jumps it whenever no task is ready. It does not keep the tasks, because the order in which it
//! wakes them cannot be repeated, and because a crash must drop all the tasks of one host.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::{future::BoxFuture, task::AtomicWaker};
use parking_lot::Mutex;
use rand::{SeedableRng as _, rngs::Xoshiro256PlusPlus, seq::SliceRandom as _};
use wvm_node::Tasks;
use wvm_types::Name;

/// The number of the future that [`Scheduler::run`] is given.
const MAIN: u64 = 0;

thread_local! {
    static CURRENT: RefCell<(u64, Option<Arc<Process>>)> = const { RefCell::new((MAIN, None)) };
}

/// The number of the task that is running.
pub fn current_task() -> u64 {
    CURRENT.with_borrow(|(task, _)| *task)
}

/// The host whose task is running, if it is a host's.
pub fn current_host() -> Option<Name> {
    CURRENT.with_borrow(|(_, process)| process.as_ref().map(|process| process.host.clone()))
}

#[derive(Debug, thiserror::Error)]
#[error("it has not ended after {0} turns")]
pub struct TooLong(pub u64);

#[derive(Default)]
pub struct Scheduler {
    tasks: Mutex<BTreeMap<u64, Task>>,
    ready: Arc<Ready>,
    last_task: AtomicU64,
    turns: AtomicU64,
    /// Whether a process has been killed whose tasks have yet to be dropped.
    has_dead: AtomicBool,
}

struct Task {
    future: BoxFuture<'static, ()>,
    waker: Waker,
    process: Option<Arc<Process>>,
}

#[derive(Default)]
struct Ready {
    tasks: Mutex<BTreeSet<u64>>,
    scheduler: AtomicWaker,
}

struct TaskWaker {
    task: u64,
    ready: Arc<Ready>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ready.tasks.lock().insert(self.task);
        self.ready.scheduler.wake();
    }
}

/// The tasks of one host, from its start until its crash.
pub(crate) struct Process {
    host: Name,
    is_killed: AtomicBool,
}

impl Process {
    pub fn new(host: Name) -> Arc<Self> {
        Arc::new(Self { host, is_killed: false.into() })
    }

    pub fn is_killed(&self) -> bool {
        self.is_killed.load(Ordering::Relaxed)
    }
}

/// What a node is given to start its tasks with.
pub(crate) struct Spawner {
    pub scheduler: Arc<Scheduler>,
    pub process: Arc<Process>,
}

impl Tasks for Spawner {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        if !self.process.is_killed() {
            self.scheduler.add(task, Some(self.process.clone()));
        }
    }
}

impl Scheduler {
    /// Runs `main` and all that it starts, until `main` ends or the tasks have had `most_turns` between them. Tasks that
    /// are ready together run in the order of their start, or with a `seed` in a random one.
    pub fn run<F: Future>(
        seed: Option<u64>,
        most_turns: u64,
        main: impl FnOnce(Arc<Self>) -> F,
    ) -> anyhow::Result<F::Output> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        let scheduler = Arc::<Self>::default();
        let _entered = runtime.enter();
        let _cleared = Cleared(&scheduler);
        let mut main = pin!(main(scheduler.clone()));
        let main_waker = scheduler.waker(MAIN);
        let mut rng = seed.map(Xoshiro256PlusPlus::seed_from_u64);
        let mut round = Vec::new();
        runtime.block_on(poll_fn(|context| {
            scheduler.ready.scheduler.register(context.waker());
            // Once its budget is used up, tokio answers every task that it must wait.
            while tokio::task::coop::has_budget_remaining() {
                if scheduler.has_dead.swap(false, Ordering::Relaxed) {
                    scheduler.drop_tasks(|task| task.process.as_ref().is_some_and(|process| process.is_killed()));
                }
                if round.is_empty() {
                    round.extend(std::mem::take(&mut *scheduler.ready.tasks.lock()).into_iter().rev());
                    if let Some(rng) = &mut rng {
                        round.shuffle(rng);
                    }
                }
                let Some(task) = round.pop() else { return Poll::Pending };
                if scheduler.turns.fetch_add(1, Ordering::Relaxed) == most_turns {
                    return Poll::Ready(Err(TooLong(most_turns).into()));
                }
                if task != MAIN {
                    scheduler.poll(task);
                } else if let Poll::Ready(output) = main.as_mut().poll(&mut Context::from_waker(&main_waker)) {
                    return Poll::Ready(Ok(output));
                }
            }
            context.waker().wake_by_ref();
            Poll::Pending
        }))
    }

    /// How many turns the tasks have had.
    pub fn turns(&self) -> u64 {
        self.turns.load(Ordering::Relaxed)
    }

    /// Starts a task that belongs to no host, and so outlasts their crashes.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.add(Box::pin(task), None);
    }

    /// No task of the process gets another turn.
    pub(crate) fn kill(&self, process: &Process) {
        process.is_killed.store(true, Ordering::Relaxed);
        self.has_dead.store(true, Ordering::Relaxed);
    }

    /// A waker for a task, which is woken for its first turn.
    fn waker(&self, task: u64) -> Waker {
        let waker = Waker::from(Arc::new(TaskWaker { task, ready: self.ready.clone() }));
        waker.wake_by_ref();
        waker
    }

    fn add(&self, future: BoxFuture<'static, ()>, process: Option<Arc<Process>>) {
        let number = self.last_task.fetch_add(1, Ordering::Relaxed) + 1;
        self.tasks.lock().insert(number, Task { future, waker: self.waker(number), process });
    }

    fn poll(&self, number: u64) {
        let Some(mut task) = self.tasks.lock().remove(&number) else { return };
        CURRENT.set((number, task.process.clone()));
        if task.future.as_mut().poll(&mut Context::from_waker(&task.waker)).is_pending() {
            self.tasks.lock().insert(number, task);
        }
        CURRENT.set((MAIN, None));
    }

    fn drop_tasks(&self, is_dropped: impl Fn(&Task) -> bool) {
        // They are dropped outside the lock, since that may start other tasks.
        let dropped: Vec<_> = self.tasks.lock().extract_if(.., |_, task| is_dropped(task)).collect();
        drop(dropped);
    }
}

/// Drops the tasks that are left at the end. They hold the scheduler, so it would never drop them by itself.
struct Cleared<'a>(&'a Scheduler);

impl Drop for Cleared<'_> {
    fn drop(&mut self) {
        while !self.0.tasks.lock().is_empty() {
            self.0.drop_tasks(|_| true);
        }
    }
}
