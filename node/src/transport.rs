//! How a host reaches other machines.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Method;
use wvm_fleet::{LinkError, Member, Reply};
use wvm_protocol::Request;
use wvm_registry::oci::Address;
use wvm_types::{Digest, Name};

pub trait Transport: Send + Sync {
    /// A connection to a member, which may be one that has been idle.
    fn connect<'a>(&'a self, member: &'a Member) -> BoxFuture<'a, Result<Box<dyn Connection>, LinkError>>;

    /// A connection that the member has just answered on, for a request whose arrival must not be left in doubt.
    fn connect_live<'a>(&'a self, member: &'a Member) -> BoxFuture<'a, Result<Box<dyn Connection>, LinkError>>;

    /// A connection to whichever host of the fleet is at `address`.
    fn connect_to<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<Box<dyn Connection>, LinkError>>;

    /// Closes the connections to hosts that have been revoked.
    fn drop_revoked(&self);

    /// Whether [`Transport::connect_live`] would end at once.
    fn is_live(&self, member: &Member) -> bool;

    /// The hosts that have a relay link to this one.
    fn relayed_hosts(&self) -> Vec<Name>;

    /// A module from a registry outside the fleet.
    fn download<'a>(
        &'a self,
        registry: &'a Address,
        digest: Digest,
    ) -> BoxFuture<'a, Result<Bytes, wvm_registry::Error>>;
}

pub trait Connection: Send + Sync {
    /// The error tells a request that was never sent from one that was never answered.
    fn request<'a>(
        &'a self,
        method: Method,
        path: &'a str,
        body: Bytes,
        limit: Duration,
    ) -> BoxFuture<'a, Result<Reply, LinkError>>;
}

impl dyn Connection {
    /// Sends a request, and gives the answer whatever its status is.
    pub async fn send<A>(&self, request: Request<A>, limit: Duration) -> Result<Reply, LinkError> {
        self.request(request.method, &request.path, request.body, limit).await
    }
}
