//! The little of WASI 0.2 that the runtimes of other languages need: clocks, randomness, and output to the log.
//!
//! A component may import any of the rest, since toolchains link it in unasked. There are no folders, no environment and
//! no input, and a call of anything else halts the junction.

use std::borrow::Cow;

use rand::Rng as _;
use wasmtime::{
    Result, StoreContextMut, bail,
    component::{
        Component, ComponentNamedList, ComponentType, Lift, Linker, LinkerInstance, Lower, Resource, ResourceType,
        types::ComponentItem,
    },
};
use wvm_types::limits;

use crate::guest::{Guest, wvm::junction::host::Host as _};

const NANOS_PER_MILLI: u64 = 1_000_000;
/// How much a stream says that it takes in one write.
const WRITE_BYTES: u64 = 64 * limits::KIB as u64;

/// Every resource of WASI is of this one type. The number in a pollable is when it is ready, by [`Guest::elapsed`].
type Handle = Resource<()>;

#[derive(ComponentType, Lower)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    #[expect(dead_code, reason = "the type must have the shape that WASI gives it")]
    LastOperationFailed(Handle),
    #[component(name = "closed")]
    Closed,
}

type Written = Result<(), StreamError>;

/// What one instance has of WASI.
#[derive(Default)]
pub(crate) struct Wasi {
    handles: usize,
    /// When the monotonic clock was first read, and what it last said, in milliseconds.
    began: Option<i64>,
    elapsed: u64,
    /// The output that no line break has ended yet.
    line: Vec<u8>,
    /// The stream of bytes that stands in for randomness, if the instance is sealed.
    seeded: Option<Box<blake3::OutputReader>>,
}

impl Wasi {
    /// Its random numbers follow from `seed` alone, in every release.
    pub fn seeded(seed: &[u8]) -> Self {
        Self { seeded: Some(blake3::Hasher::new().update(seed).finalize_xof().into()), ..Self::default() }
    }

    fn open(&mut self, number: u64) -> Result<Handle> {
        self.handles += 1;
        if self.handles > limits::WASI_HANDLES {
            bail!("it went over the limit of {} open streams and timers", limits::WASI_HANDLES);
        }
        Ok(Resource::new_own(number.try_into().unwrap_or(u32::MAX)))
    }

    fn random_bytes(&mut self, count: u64) -> Result<Vec<u8>> {
        if count > limits::CALL_BYTES as u64 {
            bail!("it asked for over {} of random bytes at once", limits::size(limits::CALL_BYTES));
        }
        let mut bytes = vec![0; count as usize];
        match &mut self.seeded {
            Some(stream) => stream.fill(&mut bytes),
            None => rand::rng().fill_bytes(&mut bytes),
        }
        Ok(bytes)
    }

    fn random_number(&mut self) -> Result<u64> {
        Ok(self.random_bytes(8)?.into_iter().fold(0, |number, byte| number << 8 | u64::from(byte)))
    }
}

impl Guest {
    /// The monotonic clock, in milliseconds. It follows the host's clock, which jumps in a test, but never goes back.
    fn elapsed(&mut self) -> Result<u64> {
        let now = self.now()?;
        let since_first = now - *self.wasi.began.get_or_insert(now);
        self.wasi.elapsed = self.wasi.elapsed.max(since_first.try_into().unwrap_or(0));
        Ok(self.wasi.elapsed)
    }

    /// Waits until the first of these pollables is ready, and gives the places of those that are.
    fn poll(&mut self, pollables: &[Handle]) -> Result<Vec<u32>> {
        self.charge(pollables.len() * limits::ROUTE_CALL_BYTES)?;
        let Some(first) = pollables.iter().map(Resource::rep).min() else { bail!("it polled nothing") };
        if u64::from(first) > self.wasi.elapsed && u64::from(first) > self.elapsed()? {
            self.sleep(u64::from(first) - self.wasi.elapsed)?;
            self.wasi.elapsed = first.into();
        }
        let ready = (0..).zip(pollables).filter(|(_, pollable)| u64::from(pollable.rep()) <= self.wasi.elapsed);
        Ok(ready.map(|(place, _)| place).collect())
    }

    fn write_output(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.wasi.line.extend(piece);
            if piece.ends_with(b"\n") || self.wasi.line.len() >= limits::LOG_BYTES {
                self.flush_output();
            }
        }
    }

    pub(crate) fn flush_output(&mut self) {
        let line = std::mem::take(&mut self.wasi.line);
        if !line.is_empty() {
            self.logs.add(String::from_utf8_lossy(&line).trim_end_matches(['\r', '\n']));
        }
    }
}

/// The linker with each interface of WASI that the component imports, under the very version that it names.
pub(crate) fn linker_for<'a>(component: &Component, linker: &'a Linker<Guest>) -> Result<Cow<'a, Linker<Guest>>> {
    let engine = component.engine();
    let mut linker = Cow::Borrowed(linker);
    for (import, item) in component.component_type().imports(engine) {
        let interface = import.strip_prefix("wasi:").and_then(|it| it.split_once("@0.2."));
        let (Some((interface, _)), ComponentItem::ComponentInstance(instance)) = (interface, item.ty) else { continue };
        let mut definitions = linker.to_mut().instance(import)?;
        for (name, item) in instance.exports(engine) {
            match item.ty {
                ComponentItem::Resource(_) => definitions.resource(name, ResourceType::host::<()>(), close)?,
                ComponentItem::ComponentFunc(_) => {
                    Function { definitions: &mut definitions, interface, name }.define()?
                }
                _ => {}
            }
        }
    }
    Ok(linker)
}

fn close(mut store: StoreContextMut<'_, Guest>, _: u32) -> Result<()> {
    store.data_mut().wasi.handles -= 1;
    Ok(())
}

/// One function that a component imports.
struct Function<'a, 'b> {
    definitions: &'a mut LinkerInstance<'b, Guest>,
    interface: &'a str,
    name: &'a str,
}

impl Function<'_, '_> {
    fn does<P, R>(self, body: fn(&mut Guest, P) -> Result<R>) -> Result<()>
    where
        P: ComponentNamedList + Lift + 'static,
        R: ComponentNamedList + Lower + 'static,
    {
        self.definitions.func_wrap(self.name, move |mut store, params| {
            store.data_mut().charge(0)?;
            body(store.data_mut(), params)
        })
    }

    fn define(self) -> Result<()> {
        match (self.interface, self.name.trim_start_matches("[method]")) {
            ("clocks/wall-clock", "now") => self.does(|guest, ()| {
                let millis = guest.now()?.unsigned_abs();
                Ok((Datetime { seconds: millis / 1000, nanoseconds: (millis % 1000 * NANOS_PER_MILLI) as u32 },))
            }),
            ("clocks/wall-clock", "resolution") => {
                self.does(|_, ()| Ok((Datetime { seconds: 0, nanoseconds: NANOS_PER_MILLI as u32 },)))
            }
            ("clocks/monotonic-clock", "now") => {
                self.does(|guest, ()| Ok((guest.elapsed()?.saturating_mul(NANOS_PER_MILLI),)))
            }
            ("clocks/monotonic-clock", "resolution") => self.does(|_, ()| Ok((NANOS_PER_MILLI,))),
            ("clocks/monotonic-clock", "subscribe-instant") => {
                self.does(|guest, (nanos,): (u64,)| Ok((guest.wasi.open(nanos.div_ceil(NANOS_PER_MILLI))?,)))
            }
            ("clocks/monotonic-clock", "subscribe-duration") => self.does(|guest, (nanos,): (u64,)| {
                let ready = guest.elapsed()? + nanos.div_ceil(NANOS_PER_MILLI);
                Ok((guest.wasi.open(ready)?,))
            }),
            ("io/poll", "poll") => self.does(|guest, (pollables,): (Vec<Handle>,)| Ok((guest.poll(&pollables)?,))),
            ("io/poll", "pollable.block") => {
                self.does(|guest, (pollable,): (Handle,)| guest.poll(&[pollable]).map(drop))
            }
            ("io/poll", "pollable.ready") => {
                self.does(|guest, (pollable,): (Handle,)| Ok((u64::from(pollable.rep()) <= guest.elapsed()?,)))
            }

            ("random/random", "get-random-bytes") | ("random/insecure", "get-insecure-random-bytes") => {
                self.does(|guest, (count,): (u64,)| {
                    let bytes = guest.wasi.random_bytes(count)?;
                    guest.charge(bytes.len())?;
                    Ok((bytes,))
                })
            }
            ("random/random", "get-random-u64") | ("random/insecure", "get-insecure-random-u64") => {
                self.does(|guest, ()| Ok((guest.wasi.random_number()?,)))
            }
            ("random/insecure-seed", "insecure-seed") => {
                self.does(|guest, ()| Ok(((guest.wasi.random_number()?, guest.wasi.random_number()?),)))
            }

            ("cli/stdin", "get-stdin") | ("cli/stdout", "get-stdout") | ("cli/stderr", "get-stderr") => {
                self.does(|guest, ()| Ok((guest.wasi.open(0)?,)))
            }
            ("io/streams", "input-stream.subscribe" | "output-stream.subscribe") => {
                self.does(|guest, (_,): (Handle,)| Ok((guest.wasi.open(0)?,)))
            }
            ("io/streams", "input-stream.read" | "input-stream.blocking-read") => {
                self.does(|_, (_, _): (Handle, u64)| Ok((Err::<Vec<u8>, _>(StreamError::Closed),)))
            }
            ("io/streams", "output-stream.check-write") => {
                self.does(|_, (_,): (Handle,)| Ok((Ok::<_, StreamError>(WRITE_BYTES),)))
            }
            ("io/streams", "output-stream.write" | "output-stream.blocking-write-and-flush") => {
                self.does(|guest, (_, bytes): (Handle, Vec<u8>)| {
                    guest.charge(bytes.len())?;
                    guest.write_output(&bytes);
                    Ok((Written::Ok(()),))
                })
            }
            ("io/streams", "output-stream.flush" | "output-stream.blocking-flush") => {
                self.does(|_, (_,): (Handle,)| Ok((Written::Ok(()),)))
            }

            ("cli/environment", "get-environment") => self.does(|_, ()| Ok((Vec::<(String, String)>::new(),))),
            ("cli/environment", "get-arguments") => self.does(|_, ()| Ok((Vec::<String>::new(),))),
            ("cli/environment", "initial-cwd") => self.does(|_, ()| Ok((None::<String>,))),
            (_, "get-terminal-stdin" | "get-terminal-stdout" | "get-terminal-stderr") => {
                self.does(|_, ()| Ok((None::<Handle>,)))
            }
            ("filesystem/preopens", "get-directories") => self.does(|_, ()| Ok((Vec::<(Handle, String)>::new(),))),
            (interface, name) => {
                let why = match interface {
                    "cli/exit" => "it exited, and a junction must return".to_owned(),
                    _ => format!("it called `{name}` of wasi:{interface}, and only adapters reach files and sockets"),
                };
                self.definitions.func_new(self.name, move |_, _, _, _| bail!("{why}"))
            }
        }
    }
}
