//! Who held an ID, on which node, and when: the ledger's certificates, joined into unbroken times.

use std::{
    collections::{BTreeMap, HashMap},
    ops::ControlFlow,
};

use bonafide_core::{SpiffeId, time::seconds};
use bonafide_proto::{convert::parse, v1};
use bonafide_store::{Holders, LedgerReader, LedgerRow, StoreError};
use bonafide_tls::clock;
use tonic::Status;

use crate::{Context, state::Node};

const MAX_HOLDINGS: usize = 100_000;

/// For each ID and node, by their beginnings: the ends, and how many certificates make each up.
#[derive(Default)]
struct Holdings {
    times: HashMap<(String, u32), BTreeMap<i64, (i64, u64)>>,
    count: usize,
}

impl Holdings {
    /// Rows may come in any order.
    fn add(&mut self, row: LedgerRow) {
        let times = self.times.entry((row.id, row.node)).or_default();
        let (mut from, mut until, mut certificates) = (row.issued_at, row.expires_at, 1);
        while let Some((&start, &(end, count))) = times.range(..=until).next_back().filter(|(_, held)| held.0 >= from) {
            (from, until, certificates) = (from.min(start), until.max(end), certificates + count);
            times.remove(&start);
            self.count -= 1;
        }
        times.insert(from, (until, certificates));
        self.count += 1;
    }
}

/// Shows the number and name of each node that the trail has seen join, until `each` has enough.
fn former_nodes(reader: &LedgerReader, mut each: impl FnMut(u32, SpiffeId) -> bool) -> Result<(), StoreError> {
    reader.joins(|row| {
        let node = serde_json::from_slice::<Node>(&row.detail).ok();
        if node.is_some_and(|node| each(node.number, node.id)) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    })
}

impl Context {
    pub async fn holders(&self, request: v1::ListHoldersRequest) -> Result<v1::HolderList, Status> {
        let given = |what, text: &str| (!text.is_empty()).then(|| parse::<SpiffeId>(what, text)).transpose();
        let (id, node) = (given("SPIFFE ID", &request.id)?, given("node", &request.node)?);
        if id.is_none() && node.is_none() {
            return Err(Status::invalid_argument("name an ID, a node, or both"));
        }
        self.log.catch_up().await?;
        let (mut names, node) = {
            let state = self.log.state();
            let names: HashMap<_, _> = state.nodes.all().map(|node| (node.number, node.id.clone())).collect();
            // An invite's name for a node is an entry under that node.
            let by_alias = |alias: &SpiffeId| {
                let mut entries = state.entries.naming(alias, None);
                entries.find(|entry| crate::state::is_token_alias(entry)).map(|entry| entry.parent.clone())
            };
            (names, node.map(|node| by_alias(&node).unwrap_or(node)))
        };
        let (since, until) =
            (request.since_unix, Some(request.until_unix).filter(|until| *until != 0).unwrap_or(i64::MAX));
        let read = move |reader: &LedgerReader| {
            let mut wanted = Holders::default();
            if let Some(node) = &node {
                // A node that was evicted and came back has had several numbers.
                former_nodes(reader, |number, name| {
                    if name == *node {
                        names.insert(number, name);
                    }
                    false
                })?;
                wanted.nodes.extend(names.iter().filter(|(_, name)| *name == node).map(|(number, _)| *number));
            }
            let numbers = if id.is_some() { std::mem::take(&mut wanted.nodes) } else { wanted.nodes.clone() };
            wanted.ids.extend(id.iter().map(ToString::to_string));
            let (mut holdings, mut is_too_many) = (Holdings::default(), false);
            reader.unexpired_of(since, &wanted, |row| {
                if !is_too_many && row.issued_at <= until && (node.is_none() || numbers.contains(&row.node)) {
                    holdings.add(row);
                    is_too_many = holdings.count > MAX_HOLDINGS;
                }
            })?;
            let unnamed =
                holdings.times.keys().map(|key| key.1).filter(|number| *number != 0 && !names.contains_key(number));
            let mut unnamed: std::collections::HashSet<_> = unnamed.collect();
            if !unnamed.is_empty() {
                former_nodes(reader, |number, name| {
                    names.extend(unnamed.take(&number).map(|number| (number, name)));
                    unnamed.is_empty()
                })?;
            }
            let mut found = Vec::new();
            for ((id, node_number), times) in holdings.times {
                let node = names.get(&node_number).map(ToString::to_string).unwrap_or_default();
                found.extend(times.into_iter().map(|(from_unix, (until_unix, certificates))| v1::Holding {
                    id: id.clone(),
                    node: node.clone(),
                    node_number,
                    from_unix,
                    until_unix,
                    certificates,
                }));
            }
            found
                .sort_unstable_by(|a, b| (a.from_unix, &a.id, a.node_number).cmp(&(b.from_unix, &b.id, b.node_number)));
            Ok((!is_too_many).then_some(found))
        };
        let too_many =
            || Status::resource_exhausted(format!("there are over {MAX_HOLDINGS} answers; ask for a shorter time"));
        let holdings = self.read_beside_writer(read).await?.ok_or_else(too_many)?;
        let complete_since_unix = clock::now().unix().saturating_sub(seconds(self.settings.ledger_retention));
        Ok(v1::HolderList { holdings, complete_since_unix })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn certificates_that_overlap_are_one_holding_in_whatever_order_they_come() {
        let (mut spans, mut rng) =
            ([(0, 10), (5, 15), (15, 20), (2, 3), (21, 30), (40, 50)], fastrand::Rng::with_seed(1));
        for _ in 0..100 {
            rng.shuffle(&mut spans);
            let mut holdings = Holdings::default();
            for (issued_at, expires_at) in spans {
                holdings.add(LedgerRow { issued_at, expires_at, ..LedgerRow::default() });
            }
            assert_eq!(holdings.times[&(String::new(), 0)], [(0, (20, 4)), (21, (30, 1)), (40, (50, 1))].into());
            assert_eq!(holdings.count, 3);
        }
    }
}
