//! Looks for runs and names. The command line and the console both come through here.

use http::StatusCode;
use wvm_protocol::{Cursor, PageQuery, Runs, routes};
use wvm_types::{Name, Query};

use super::{Operator, Trouble};

/// How many pages one search asks for. Past that it gives the place to go on from.
const PAGES: usize = 20;

/// Reads a query of the name tree. Labels alone, as in `role=db`, stand for the hosts that have them.
pub fn parse_name_query(text: &str) -> Result<Query, String> {
    if text.contains('=') && !text.contains('/') { format!("/hosts/*({text})").parse() } else { text.parse() }
}

impl Operator {
    /// The worklet that has just this name, if any run is of it.
    pub async fn worklet_called(&self, text: &str) -> Result<Option<Name>, Trouble> {
        let Ok(name) = text.parse() else { return Ok(None) };
        let query = PageQuery { name: Some(name), limit: Some(1), ..PageQuery::default() };
        let is_known = !self.call(routes::RUNS.query(&query)).await?.runs.is_empty();
        Ok(query.name.filter(|_| is_known))
    }

    /// Asks for pages until it has as many runs as the query's limit. Hosts of release 0.1 list runs that do not match.
    pub async fn find_runs(&self, wanted: &PageQuery) -> Result<Runs, Trouble> {
        let mut query = wanted.clone();
        let mut found: Runs = Runs { runs: Vec::new(), unreachable: Vec::new(), next: None };
        for _ in 0..if wanted.has_new_filters() { PAGES } else { 1 } {
            let page = match self.call(routes::RUNS.query(&query)).await {
                Err(Trouble::Refused(StatusCode::BAD_REQUEST, _)) if query.has_new_filters() => {
                    query = query.as_released();
                    continue;
                }
                page => page?,
            };
            found.unreachable.extend(page.unreachable);
            found.runs.extend(page.runs.into_iter().filter(|run| wanted.matches(run)));
            found.next = page.next.filter(|Cursor(launched, _)| wanted.since.is_none_or(|since| since <= *launched));
            if found.runs.len() > wanted.count() {
                found.runs.truncate(wanted.count());
                found.next = found.runs.last().map(|last| Cursor(last.launched, last.id));
            }
            if found.next.is_none() || found.runs.len() == wanted.count() {
                break;
            }
            query.before = found.next;
        }
        found.unreachable.sort();
        found.unreachable.dedup();
        Ok(found)
    }
}
