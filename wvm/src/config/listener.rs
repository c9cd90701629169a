//! A host's `[[listener]]`: where older sources send lines, and how those become events.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use wvm_gauges::Packager;
use wvm_types::{Event, Problems, Several};

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Udp(SocketAddr),
    Tcp(SocketAddr),
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().split_once("://").map(|(scheme, address)| (scheme, address.parse())) {
            Some(("udp", Ok(address))) => Ok(Self::Udp(address)),
            Some(("tcp", Ok(address))) => Ok(Self::Tcp(address)),
            _ => Err("write \"udp://127.0.0.1:5514\" or \"tcp://127.0.0.1:5514\"".into()),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Udp(address) => write!(f, "udp://{address}"),
            Self::Tcp(address) => write!(f, "tcp://{address}"),
        }
    }
}

wvm_types::serde_as_text!(Endpoint, "an address such as \"udp://127.0.0.1:5514\"");

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListenerSpec {
    listen: Endpoint,
    /// How a line becomes a payload. Without it, that is `{ line }`.
    parse: Option<Value>,
    /// The same for the message inside a syslog line.
    parse_message: Option<Value>,
    #[serde(rename = "type")]
    kind: Option<String>,
    schema: Option<String>,
    /// The addresses and networks that may send.
    #[serde(default)]
    senders: Several<String>,
}

pub struct Listening {
    pub listen: Endpoint,
    pub format: Option<Packager>,
    pub message: Option<Packager>,
    pub kind: String,
    pub schema: Option<String>,
    senders: Vec<IpNet>,
}

impl ListenerSpec {
    pub fn compile(&self, path: &str, problems: &mut Problems) -> Listening {
        let at = |key: &str| format!("{path}/{key}");
        let [format, message] = [("parse", &self.parse), ("parse_message", &self.parse_message)]
            .map(|(key, parse)| problems.take(at(key), Packager::new(parse.as_ref()?)));
        let is_syslog = matches!(format, Some(Packager::Syslog));
        let kind = self.kind.clone().unwrap_or_else(|| if is_syslog { "syslog" } else { "line" }.into());
        problems.take(at("type"), Event::check_foreign_type(&kind));
        let network = |text: &String| {
            let parsed = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
            problems.take(
                at("senders"),
                parsed.map_err(|_| format!("{text:?} is no address, and no network such as \"10.0.0.0/8\"")),
            )
        };
        let senders = self.senders.iter().filter_map(network).collect();
        let (Endpoint::Udp(address) | Endpoint::Tcp(address)) = self.listen;
        problems.add_if([
            (message.is_some() && !is_syslog, at("parse_message"), "`parse_message` goes with `parse = \"syslog\"`"),
            (
                self.senders.is_empty() && !address.ip().is_loopback(),
                at("listen"),
                "whoever reaches this can trip rules: list their networks in `senders`, or listen on 127.0.0.1",
            ),
        ]);
        Listening { listen: self.listen, format, message, kind, schema: self.schema.clone(), senders }
    }
}

impl Listening {
    pub fn admits(&self, sender: IpAddr) -> bool {
        self.senders.is_empty() || self.senders.iter().any(|network| network.contains(&sender.to_canonical()))
    }
}
