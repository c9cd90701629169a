//! `console` and `demo`.

use std::{net::Ipv4Addr, path::PathBuf};

use anyhow::{Context as _, Result};
use clap::Args;
use tokio::net::TcpListener;

use super::{Exit, Remote, complain, stop_signal};
use crate::{console, local::demo};

#[derive(Args)]
pub struct Console {
    /// Worklets to offer for launching: their folders or files, folders of those, or references [default: .]
    worklets: Vec<PathBuf>,
    /// On 127.0.0.1; 0 for any that is free. Links can be shared by those who use the same
    #[arg(long, default_value_t = 7480)]
    port: u16,
    /// Only print the link
    #[arg(long)]
    no_open: bool,
    #[command(flatten)]
    remote: Remote,
}

impl Console {
    pub(super) async fn main(self) -> Result<Exit> {
        let (operator, stopped) = (self.remote.operator().await?, stop_signal()?);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {}: give --port", self.port))?;
        let worklets = if self.worklets.is_empty() { vec![".".into()] } else { self.worklets };
        let tell = |link: &str| match self.remote.output.json {
            true => anstream::println!("{}", serde_json::json!({"url": link})),
            false => console::announce(link),
        };
        tokio::select! {
            served = console::serve((operator, worklets), listener, !self.no_open, tell) => served?,
            () = stopped => {}
        }
        Ok(Exit::Succeeded)
    }
}

#[derive(Args)]
pub struct Demo {
    /// Open the console on it, and go on breaking it until Ctrl-C
    #[arg(long)]
    console: bool,
}

impl Demo {
    pub(super) async fn main(self) -> Result<Exit> {
        Ok(Box::pin(demo::demo(self.console))
            .await
            .map_or_else(|why| (complain(&why), Exit::Failed).1, |()| Exit::Succeeded))
    }
}
