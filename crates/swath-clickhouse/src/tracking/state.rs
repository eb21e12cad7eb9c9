//! One job's durable records. They are found by the table that it writes, and saved only when they differ.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use swath_core::Result;
use swath_core::retention::Claim;

use crate::catalog::Table;
use crate::sql::{any, literal};
use crate::station::Station;
use crate::store::durable::{
    DurableStore, RecordBatch, RecordGroup, StoredRecord, build_key_condition,
    build_table_condition,
};

const CLAIM_KEY: &str = "claim";
/// Begins the keys of records that are large, and are read only when they are needed.
pub const LAZY_PREFIX: &str = "~";

pub struct JobState {
    store: DurableStore,
    database: String,
    group: RecordGroup,
    /// As the server has them. A lazy record may be absent.
    saved: BTreeMap<String, String>,
    /// An empty text removes the record.
    unsaved: BTreeMap<String, String>,
    /// Whether the durable table exists for this user.
    pub exists: bool,
    pub is_new: bool,
}

impl JobState {
    /// Also returns the records that pass `shared_condition`.
    pub async fn load(
        station: &Station,
        output: &Table,
        claim: &Claim,
        shared_condition: String,
    ) -> Result<(Self, Vec<StoredRecord>)> {
        let group = RecordGroup::new(output, &claim.get_owner());
        let condition = any([
            format!("({} AND NOT startsWith(key, {}))", group.to_condition(), literal(LAZY_PREFIX)),
            format!("({} AND key = '{CLAIM_KEY}')", build_table_condition(output)),
            shared_condition,
        ]);
        let loaded = station.durable.load(&condition).await?;
        let exists = loaded.is_some();
        let mut records = loaded.unwrap_or_default();
        let is_own = |record: &StoredRecord| {
            record.group == group && record.database == station.server.database
        };
        let chosen = choose_claim(&records, output, claim, &station.job_names)?.cloned();
        let mut unsaved = BTreeMap::new();
        if let Some(chosen) = chosen.as_ref().filter(|chosen| !is_own(chosen)) {
            let condition = any([group.to_condition(), chosen.group.to_condition()]);
            let both = station.durable.load(&condition).await?.unwrap_or_default();
            let is_adopted = |record: &&StoredRecord| {
                (&record.group, &record.database) == (&chosen.group, &chosen.database)
            };
            unsaved.extend(
                both.iter()
                    .filter(|record| is_own(record))
                    .map(|record| (record.key.clone(), String::new())),
            );
            unsaved.extend(
                both.iter()
                    .filter(is_adopted)
                    .map(|record| (record.key.clone(), record.text.clone())),
            );
        }
        let saved =
            records.extract_if(.., |record| is_own(record)).map(|record| (record.key, record.text));
        let saved = BTreeMap::from_iter(saved.filter(|_| unsaved.is_empty()));
        let (store, database) = (station.durable.clone(), station.server.database.clone());
        let mut state =
            Self { store, database, saved, group, unsaved, exists, is_new: chosen.is_none() };
        state.put(CLAIM_KEY, claim)?;
        Ok((state, records))
    }

    fn find_text(&self, key: &str) -> Option<&String> {
        self.unsaved.get(key).or(self.saved.get(key))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.find_text(key)
            .filter(|text| !text.is_empty())
            .map(|text| self.group.decode(key, text))
            .transpose()
    }

    /// The records whose keys begin with `prefix`, by the rest of the key.
    pub fn list_with_prefix<T: DeserializeOwned>(
        &self,
        prefix: &str,
    ) -> Result<BTreeMap<String, T>> {
        let mut found = BTreeMap::new();
        for (key, name) in self
            .saved
            .keys()
            .chain(self.unsaved.keys())
            .filter_map(|key| Some((key, key.strip_prefix(prefix)?)))
        {
            found.extend(self.get(key)?.map(|record| (name.to_owned(), record)));
        }
        Ok(found)
    }

    /// Makes lazy records available to [`Self::get`].
    pub async fn load_lazy(&mut self, keys: impl IntoIterator<Item = String>) -> Result<()> {
        let missing = Vec::from_iter(keys.into_iter().filter(|key| self.find_text(key).is_none()));
        if !missing.is_empty() && !self.is_new {
            let condition =
                format!("{} AND {}", self.group.to_condition(), build_key_condition(missing));
            let records = self.store.load(&condition).await?.unwrap_or_default();
            let own = records.into_iter().filter(|record| record.database == self.database);
            self.saved.extend(own.map(|record| (record.key, record.text)));
        }
        Ok(())
    }

    pub fn put(&mut self, key: &str, record: &impl Serialize) -> Result<()> {
        self.put_text(key, serde_json::to_string(record)?);
        Ok(())
    }

    pub fn remove(&mut self, key: &str) {
        self.put_text(key, String::new());
    }

    fn put_text(&mut self, key: &str, text: String) {
        if self.find_text(key) != Some(&text) {
            self.unsaved.insert(key.to_owned(), text);
        }
    }

    /// Saves what has changed, atomically with `batch`.
    pub async fn save(&mut self, mut batch: RecordBatch) -> Result<()> {
        self.unsaved.iter().for_each(|(key, text)| batch.put_text(&self.group, key, text.clone()));
        if !batch.is_empty() {
            self.store.save(&batch).await?;
        }
        self.saved.append(&mut self.unsaved);
        Ok(())
    }
}

/// The claim of the state to continue. One under the table's UUID is preferred to one under its name.
fn choose_claim<'r>(
    records: &'r [StoredRecord],
    output: &Table,
    claim: &Claim,
    job_names: &[String],
) -> Result<Option<&'r StoredRecord>> {
    let stored = records.iter().filter(|record| record.key == CLAIM_KEY && record.is_about(output));
    let (by_id, by_name): (Vec<_>, Vec<_>) =
        stored.partition(|record| record.group.table_id == output.get_id());
    for candidates in [by_id, by_name] {
        let claims =
            candidates.iter().map(|record| record.decode()).collect::<Result<Vec<Claim>>>()?;
        if let Some(index) = claim.select_state(&Vec::from_iter(&claims), job_names) {
            return Ok(Some(candidates[index]));
        }
    }
    Ok(None)
}
