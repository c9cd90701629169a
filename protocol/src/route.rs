//! A route with its types, which becomes a request as its query and its body are filled in.

use std::{borrow::Cow, fmt, marker::PhantomData};

use bytes::Bytes;
use http::Method;
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use wvm_types::{Power, to_json};

/// Who may call a route.
#[derive(Clone, Copy)]
pub enum Audience {
    Operators(Power),
    Hosts,
    /// Operators and hosts alike.
    Members,
    /// Those who hold a token, and have yet to join.
    Invitations,
}

impl fmt::Display for Audience {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operators(power) => write!(f, "operators who may {}", format!("{power:?}").to_lowercase()),
            Self::Hosts => f.write_str("hosts"),
            Self::Members => f.write_str("members"),
            Self::Invitations => f.write_str("invitations"),
        }
    }
}

/// A body that is not JSON.
#[derive(JsonSchema)]
#[schemars(rename = "Bytes", extend("format" = "binary"))]
pub struct Binary(#[schemars(with = "String")] pub Bytes);

/// An answer that has no body.
#[derive(JsonSchema)]
pub struct Empty;

/// The body of a successful answer.
pub trait Answer: Sized {
    fn decode(body: Bytes) -> serde_json::Result<Self>;
}

impl<T: DeserializeOwned> Answer for T {
    fn decode(body: Bytes) -> serde_json::Result<Self> {
        serde_json::from_slice(&body)
    }
}

impl Answer for Binary {
    fn decode(body: Bytes) -> serde_json::Result<Self> {
        Ok(Self(body))
    }
}

impl Answer for Empty {
    fn decode(_: Bytes) -> serde_json::Result<Self> {
        Ok(Self)
    }
}

/// A route that takes the query `Q` and the body `B`, and answers with `A`. `()` stands for no query or no body.
pub struct Route<Q, B, A> {
    pub method: Method,
    /// It may have one parameter in braces, for [`Route::at`].
    pub path: Cow<'static, str>,
    pub audience: Audience,
    pub body: Bytes,
    types: PhantomData<fn(Q, B) -> A>,
}

/// A route that needs nothing more, and so can be sent.
pub type Request<A> = Route<(), (), A>;

impl<Q, B, A> Route<Q, B, A> {
    pub(crate) const fn new(method: Method, path: &'static str, audience: Audience) -> Self {
        Self { method, path: Cow::Borrowed(path), audience, body: Bytes::new(), types: PhantomData }
    }

    fn retype<NewQ, NewB>(self) -> Route<NewQ, NewB, A> {
        Route { method: self.method, path: self.path, audience: self.audience, body: self.body, types: PhantomData }
    }

    /// Fills in the parameter of its path, which is an id or a digest, and so needs no escaping.
    pub fn at(mut self, parameter: impl fmt::Display) -> Self {
        if let Some(((before, _), (_, after))) = self.path.split_once('{').zip(self.path.split_once('}')) {
            self.path = format!("{before}{parameter}{after}").into();
        }
        self
    }

    pub fn query(mut self, query: &Q) -> Route<(), B, A>
    where
        Q: Serialize,
    {
        let query = serde_urlencoded::to_string(query).expect("every query is a struct of plain values");
        if !query.is_empty() {
            self.path = format!("{}?{query}", self.path).into();
        }
        self.retype()
    }

    pub fn json(self, body: &B) -> Route<Q, (), A>
    where
        B: Serialize,
    {
        Self { body: to_json(body).into(), ..self }.retype()
    }
}

impl<Q, A> Route<Q, Binary, A> {
    pub fn bytes(self, body: impl Into<Bytes>) -> Route<Q, (), A> {
        Self { body: body.into(), ..self }.retype()
    }
}

impl<A> Request<A> {
    /// If `is_urgent`, lets the request use the places that a host keeps for urgent work.
    pub fn urgent_if(mut self, is_urgent: bool) -> Self {
        if is_urgent {
            let joint = if self.path.contains('?') { '&' } else { '?' };
            self.path = format!("{}{joint}{}", self.path, crate::URGENT).into();
        }
        self
    }
}

impl<Q, B, A> Clone for Route<Q, B, A> {
    fn clone(&self) -> Self {
        Self { method: self.method.clone(), path: self.path.clone(), body: self.body.clone(), ..*self }
    }
}

#[cfg(test)]
mod tests {
    use crate::{EventQuery, RunQuery, routes};

    #[test]
    fn a_request_has_only_the_parts_of_its_query_that_are_given_and_users_text_stays_text() {
        let wait = RunQuery { wait: "90s".parse().ok(), ..RunQuery::default() };
        assert_eq!(routes::RUN.at("06b1").query(&wait).urgent_if(true).path, "/v1/runs/06b1?wait=1m30s&urgent=true");
        assert_eq!(routes::RUN.at("06b1").query(&RunQuery::default()).path, "/v1/runs/06b1");
        let odd = EventQuery { kind: Some("a&host=b c".into()), host: None, limit: None };
        assert_eq!(routes::EVENTS.query(&odd).path, "/v1/events?type=a%26host%3Db+c");
    }
}
