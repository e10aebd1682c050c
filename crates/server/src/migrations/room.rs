//! The room that receivers' counts take. Past it they lose names, and never a call or the time of the last use.

use std::collections::BTreeMap;

use bonafide_core::migration::{Group, MAX_ROWS, Row};

use super::receivers::{Counts, OTHERS, Uses};

/// Of counts as they are stored. Each receiver is sure of this much.
const OWN_BYTES: usize = 2 << 10;
/// What one node's receivers for a migration have in common, beyond that.
const SHARED_BYTES: usize = 2 << 20;

impl Counts {
    /// What it takes of the shared room.
    fn excess(&self) -> usize {
        serde_json::to_vec(self).map_or(0, |json| json.len()).saturating_sub(OWN_BYTES)
    }

    /// Counts all users but the `named` latest ones together.
    fn with_latest_users(self, named: usize) -> Self {
        let mut all: Vec<_> = self.users.into_iter().collect();
        all.sort_by_key(|(_, uses)| std::cmp::Reverse(uses.last_at_ms));
        let mut users = BTreeMap::<String, Uses>::new();
        for (place, (name, uses)) in all.into_iter().enumerate() {
            users.entry(if place < named { name } else { OTHERS.into() }).or_default().add(uses);
        }
        Self { rows: self.rows, users }
    }

    /// Counts the calls of all other rows as of no group.
    fn with_rows(mut self, mut keeps: impl FnMut(&Row) -> bool) -> Self {
        self.rows.iter_mut().filter(|row| !keeps(row)).for_each(|row| row.group.clear());
        Self::sum([&self])
    }

    /// For a sum, which receivers could otherwise fill with ever new names.
    pub fn with_few_rows_beside(self, groups: &[Group]) -> Self {
        let mut room = 0..MAX_ROWS;
        self.with_rows(|row| groups.iter().any(|group| group.name == row.group) || room.next().is_some())
    }

    /// Gives it with what it takes of the shared room. `taken` is what the node's other receivers take.
    pub fn fitted(mut self, taken: impl FnOnce() -> usize) -> (Self, usize) {
        let mut excess = self.excess();
        let room = if excess == 0 { 0 } else { SHARED_BYTES.saturating_sub(taken()) };
        let steps: [fn(Self) -> Self; 3] =
            [|all| all.with_latest_users(1), |all| all.with_rows(|_| false), |all| all.with_latest_users(0)];
        for step in steps {
            if excess > room {
                self = step(self);
                excess = self.excess();
            }
        }
        (self, excess)
    }
}

#[cfg(test)]
mod tests {
    use bonafide_core::migration::{MAX_USER_BYTES, MAX_USERS, Path};

    use super::*;

    fn counts(rows: usize, users: usize, filler: &str) -> Counts {
        let row = |number| Row { group: format!("{number:064}"), path: Path::Svid, allowed: 1, denied: 2, revoked: 3 };
        let user = |number: usize| {
            (format!("{number:03}{}", filler.repeat(MAX_USER_BYTES - 3)), Uses { calls: 5, last_at_ms: number as i64 })
        };
        Counts { rows: (0..rows).map(row).collect(), users: (0..users).map(user).collect() }
    }

    fn totals(Counts { rows, users }: &Counts) -> ([u64; 3], u64, Option<i64>) {
        let calls = rows.iter().fold([0; 3], |[a, d, r], row| [a + row.allowed, d + row.denied, r + row.revoked]);
        (calls, users.values().map(|uses| uses.calls).sum(), users.values().map(|uses| uses.last_at_ms).max())
    }

    #[test]
    fn a_byte_past_the_room_costs_names_and_no_call_or_last_use() {
        let full = counts(MAX_ROWS, MAX_USERS, "a");
        let sizes = |counts: &Counts, taken| {
            let (fitted, excess) = counts.clone().fitted(|| taken);
            assert!(totals(&fitted) == totals(counts) && excess == fitted.excess() && taken + excess <= 2 << 20);
            (fitted.rows.len(), fitted.users.len())
        };
        assert_eq!(sizes(&full, (2 << 20) - full.excess()), (MAX_ROWS, MAX_USERS));
        assert_eq!(sizes(&full, (2 << 20) - full.excess() + 1), (MAX_ROWS, 2));
        assert_eq!(sizes(&full, 2 << 20), (1, 2));
        // JSON takes six bytes for each of these.
        assert_eq!(sizes(&counts(2, 2, "\u{1}"), 2 << 20), (1, 1));
        assert_eq!(sizes(&counts(4, 2, "a"), 2 << 20), (4, 2));
    }

    #[test]
    fn a_sum_keeps_the_rows_of_real_groups_and_256_more() {
        let (all, name) = (counts(1000, 0, ""), format!("{:064}", 999));
        let real = Group { name: name.clone(), members: Vec::new(), percent: 0, is_rolled_back: false };
        let sum = all.clone().with_few_rows_beside(&[real]);
        assert_eq!((sum.rows.len(), totals(&sum)), (256 + 2, totals(&all)));
        assert!(sum.rows.iter().any(|row| row.group == name));
    }
}
