//! The sandbox on an author's own machine, for tests and for asking a module what it declares.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read as _, Write as _},
    os::unix::fs::{MetadataExt as _, OpenOptionsExt as _},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use anyhow::{Result, anyhow};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use wvm_sandbox::{DiskCache, Ending, Host, Input, Logs, ModuleSource, Sandbox};
use wvm_types::{Digest, Fault, Time, limits};

const CACHE_BYTES: u64 = 256 * limits::MIB as u64;
const SECRET_BYTES: usize = 32;

/// The one sandbox of this process. It keeps compiled code in the user's cache, if there is one.
pub fn sandbox() -> Result<Arc<Sandbox>> {
    static SANDBOX: LazyLock<Result<Arc<Sandbox>, String>> = LazyLock::new(|| {
        let sandbox = Sandbox::new(usize::MAX)?;
        if let Some(disk) = disk_cache() {
            sandbox.keep_on_disk(disk);
        }
        Ok(Arc::new(sandbox))
    });
    SANDBOX.clone().map_err(anyhow::Error::msg)
}

/// Each user has a cache of their own, even under `sudo` with another's home.
pub fn disk_cache() -> Option<DiskCache> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let dir = named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("wvm");
    let user = rustix::process::geteuid().as_raw();
    let secret = secret(&dir, &dir.join(format!("compiled-{user}.key")), user).ok()?;
    Some(DiskCache::new(dir.join(format!("compiled-{user}")), &secret, CACHE_BYTES))
}

/// Whoever knows the secret can have this user run native code, so it counts only if it is this user's alone.
fn secret(dir: &Path, path: &Path, user: u32) -> io::Result<[u8; SECRET_BYTES]> {
    fs::create_dir_all(dir)?;
    if let Ok(mut new) = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
        new.write_all(&rand::random::<[u8; SECRET_BYTES]>())?;
    }
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.uid() != user || metadata.mode() & 0o077 != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut secret = [0; SECRET_BYTES];
    file.read_exact(&mut secret).map(|()| secret)
}

/// A module that says what it declares has no host.
struct NoHost;

fn refuse<'a, T: Send + 'a>() -> BoxFuture<'a, Result<T, Fault>> {
    Box::pin(std::future::ready(Err(Fault::Denied("only a junction can do that, and none is running".into()))))
}

impl Host for NoHost {
    fn begin(&mut self) {}

    fn call<'a>(&'a mut self, _: &'a str, _: Value) -> BoxFuture<'a, Result<Value, Fault>> {
        refuse()
    }

    fn emit<'a>(&'a mut self, _: &'a str, _: Value) -> BoxFuture<'a, Result<(), Fault>> {
        refuse()
    }

    fn now(&self) -> Time {
        Time::default()
    }
}

/// Runs one of the junctions that an SDK adds for wvm itself, and gives its output. An error ends with what it logged.
pub fn ask(source: &dyn ModuleSource, module: Digest, junction: &str, args: &Value) -> Result<Value> {
    let asking = async {
        let sandbox = sandbox()?;
        let module = sandbox.module(module, source).await.map_err(anyhow::Error::msg)?;
        let empty = json!({});
        let input = Input {
            junction,
            args,
            state: &empty,
            context: &empty,
            memory_bytes: limits::ROUTE_MEMORY_BYTES,
            fuel: Some(limits::ROUTE_FUEL),
        };
        let logs = Logs::default();
        match sandbox.run(module, input, &mut NoHost, &logs).await {
            Ending::Succeeded { output, .. } => Ok(output),
            Ending::Failed { error, .. } => {
                // The sandbox takes all that runs on fuel for a route function.
                let error = error.replacen("the route function", "its top level", 1);
                Err(anyhow!("{}", [vec![error], logs.take()].concat().join("\n")))
            }
        }
    };
    // Files are loaded by code that is not async, on a thread of a runtime or not. So this has a thread of its own.
    let work = || tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(asking);
    std::thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("the sandbox failed"))?
}
