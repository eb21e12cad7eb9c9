//! Which of a table's durable states is a job's. State is found by table, so that it outlives the
//! job's name; the name only separates several jobs that write one table.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// Stored with the state.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    pub kind: String,
    /// Empty for a kind of which a table has only one job.
    pub job: String,
    /// Those that the job writes.
    pub columns: BTreeSet<String>,
    /// A hash that tells it from other jobs that write those columns, for other rows.
    pub selection: String,
}

impl Claim {
    /// What the state's records are stored under.
    pub fn get_owner(&self) -> String {
        format!("{} {}", self.kind, self.job)
    }

    /// The index of the state to continue. `stored` is oldest first, and `job_names` are the project's.
    pub fn select_state(&self, stored: &[&Self], job_names: &[String]) -> Option<usize> {
        let is_own = |claim: &Self| claim.get_owner() == self.get_owner();
        let has_own = stored.iter().any(|claim| is_own(claim));
        let is_abandoned = |claim: &Self| {
            claim.kind == self.kind
                && !job_names.contains(&claim.job)
                && !claim.columns.is_disjoint(&self.columns)
        };
        let is_alike = |claim: &Self| {
            is_own(claim) || is_abandoned(claim) && claim.selection == self.selection
        };
        let alike = stored.iter().rposition(|claim| is_alike(claim));
        alike.or_else(|| stored.iter().rposition(|claim| is_abandoned(claim)).filter(|_| !has_own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_claim(job: &str, column: &str, selection: &str) -> Claim {
        let columns = [column.to_owned()].into();
        Claim { kind: "fill".into(), job: job.into(), columns, selection: selection.into() }
    }

    #[test]
    fn a_renamed_job_continues_its_state_and_not_another_jobs() {
        let stored = [
            create_claim("old", "usd", "a"),
            create_claim("other", "eur", "a"),
            create_claim("live", "usd", "b"),
        ];
        let select =
            |claim: Claim| claim.select_state(&stored.each_ref(), &["new".into(), "live".into()]);
        assert_eq!(select(create_claim("new", "usd", "b")), Some(0));
        assert_eq!(select(create_claim("new", "gbp", "a")), None);
        assert_eq!(select(create_claim("live", "usd", "c")), Some(2));
    }

    #[test]
    fn a_job_that_is_renamed_back_continues_the_newer_state() {
        let stored = [create_claim("first", "usd", "a"), create_claim("second", "usd", "a")];
        assert_eq!(stored[0].select_state(&stored.each_ref(), &["first".into()]), Some(1));
    }
}
