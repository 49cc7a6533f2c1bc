//! PyTorch's flight recorder dumps, one file a rank, as pickle or JSON.

use std::fmt;
use std::io::{self, Read};
use std::path::Path;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::{Dump, Entry, pickle, sizes_must_agree};
use crate::files::read_whole;
use crate::printable;

const MOST_BYTES: u64 = 128 << 20;
/// Stack traces are most of a dump, and are not needed.
const FRAMES: &str = "frames";

pub fn read_pickle(file: &str, stream: impl Read) -> io::Result<Dump> {
    let (value, is_cut_off) = pickle::read(&read_whole(stream, MOST_BYTES)?, &[FRAMES])?;
    dump(file, &value, is_cut_off)
}

pub fn read_json(file: &str, stream: impl Read) -> io::Result<Dump> {
    let bytes = read_whole(stream, MOST_BYTES)?;
    let mut root = Map::new();
    let is_cut_off =
        match serde_json::Deserializer::from_slice(&bytes).deserialize_map(Root(&mut root)) {
            Err(error) if !error.is_eof() => return Err(error.into()),
            result => result.is_err(),
        };
    dump(file, &root.into(), is_cut_off)
}

fn dump(file: &str, root: &Value, is_cut_off: bool) -> io::Result<Dump> {
    if !is_cut_off && !["entries", "pg_config"].iter().any(|key| root.get(key).is_some()) {
        return Err(io::Error::other("it is not a flight recorder dump"));
    }
    // As for PyTorch's own analyser, the file's name ends in its rank.
    let name = Path::new(file).file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let rank = name.rsplit(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
    let groups = root["pg_config"].as_object().into_iter().flatten().map(|(name, config)| {
        let ranks = config["ranks"].as_str().map_or(config["ranks"].to_string(), str::to_owned);
        (printable(name), serde_json::from_str(&ranks).unwrap_or_default())
    });
    let entries = (1..).zip(root["entries"].as_array().into_iter().flatten());
    Ok(Dump {
        file: file.into(),
        rank: rank.and_then(|digits| digits.parse().ok()),
        groups: groups.collect(),
        entries: entries.filter_map(|(position, fields)| entry(position, fields)).collect(),
        is_cut_off,
    })
}

fn entry(position: u64, fields: &Value) -> Option<Entry> {
    let name = fields["profiling_name"].as_str()?;
    let op = name.split_once(':').map_or(name, |(_backend, op)| op);
    let is_point_to_point =
        fields["is_p2p"] == true || ["send", "recv"].iter().any(|word| op.starts_with(word));
    let mut call = op.to_owned();
    if sizes_must_agree(op) {
        // Shapes may differ where the counts do not.
        let sizes = fields["input_sizes"].as_array()?.iter().filter_map(Value::as_array);
        let count =
            sizes.map(|sizes| sizes.iter().filter_map(Value::as_u64).fold(1, u64::saturating_mul));
        let dtype = fields["input_dtypes"][0].as_str().unwrap_or("elements");
        call = format!("{op}({} x {dtype})", count.fold(0, u64::saturating_add));
    }
    let group = fields["process_group"][0].as_str().map_or(fields["pg_id"].to_string(), printable);
    let sequence = fields["collective_seq_id"].as_u64().or(fields["seq_id"].as_u64())?;
    // Some backends never mark an entry completed, and only retire it.
    let state = fields["state"].as_str()?;
    let is_untimed =
        fields["time_discovered_started_ns"].as_u64().unwrap_or(0) == 0 && name.starts_with("gloo");
    Some(Entry {
        position,
        group,
        sequence: (!is_point_to_point).then_some(sequence),
        call: printable(&call),
        is_done: state == "completed" || is_untimed && fields["retired"] == true,
    })
}

/// Reads into a map that outlives an error, so that a cut-off dump yields what it holds.
struct Root<'m>(&'m mut Map<String, Value>);

impl<'de> Visitor<'de> for Root<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a flight recorder dump")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = fields.next_key::<String>()? {
            match key.as_str() {
                "entries" => {
                    let mut entries = Vec::new();
                    let result = fields.next_value_seed(Entries(&mut entries));
                    self.0.insert(key, entries.into());
                    result?;
                }
                "pg_config" => drop(self.0.insert(key, fields.next_value()?)),
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

struct Entries<'e>(&'e mut Vec<Value>);

impl<'de> DeserializeSeed<'de> for Entries<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of entries")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(mut entry) = entries.next_element::<Map<String, Value>>()? {
            entry.remove(FRAMES);
            self.0.push(entry.into());
        }
        Ok(())
    }
}
