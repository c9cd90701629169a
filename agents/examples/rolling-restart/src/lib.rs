use std::time::Duration;

use serde::{Deserialize, Serialize};
use wvm::{Context, Result, bail};

const RELEASE_FILE: &str = "app/release";
const CHECKS: u32 = 10;
const PAUSE: Duration = Duration::from_millis(300);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Target {
    release: String,
}

#[derive(Serialize)]
struct Switched {
    previous: String,
    healthy: bool,
}

#[wvm::junction]
fn switch(ctx: &mut Context, target: Target) -> Result<Switched> {
    let mut switched = Switched { previous: ctx.files().read(RELEASE_FILE)?.trim().to_owned(), healthy: false };
    // The undo needs `previous` whether or not this succeeds.
    switched.healthy = restart_on(ctx, &target.release).map_err(|error| error.with_output(&switched))?;
    Ok(switched)
}

#[wvm::junction]
fn switch_back(ctx: &mut Context, target: Target) -> Result<()> {
    if !restart_on(ctx, &target.release)? {
        bail!("the service is not healthy on {} either", target.release);
    }
    Ok(())
}

/// Says whether the service came up.
fn restart_on(ctx: &Context, release: &str) -> Result<bool> {
    ctx.files().write(RELEASE_FILE, &format!("{release}\n"))?;
    ctx.service("app").restart()?;
    for _ in 0..CHECKS {
        if ctx.service("app").status()?.active {
            return Ok(true);
        }
        ctx.sleep(PAUSE);
    }
    Ok(false)
}
