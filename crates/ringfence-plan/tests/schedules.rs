//! Loading schedules, on the project's own examples.

use std::path::{Path, PathBuf};

use ringfence_plan::msccl::{BoundedFifo, Verdict, check};
use ringfence_plan::{Collective, Placement, Schedule, Source};

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/schedules").join(name)
}

fn ring() -> String {
    std::fs::read_to_string(example("ring_all_reduce_4.xml")).unwrap()
}

fn parse(bytes: impl Into<Vec<u8>>) -> Schedule {
    Schedule::parse(&Source::new("ring.xml", bytes)).unwrap_or_else(|error| panic!("{error}"))
}

fn digest(schedule: &Schedule) -> u64 {
    schedule.plan(Placement::InPlace).unwrap().digest()
}

#[test]
fn every_example_is_sound_and_draws_no_warning() {
    let files = example("").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|path| path.extension() == Some("xml".as_ref())).collect();
    assert!(files.len() >= 3);
    for path in files {
        let report = check(&Source::read(&path).unwrap());
        assert_eq!(report.review(), (BoundedFifo::Ok, Vec::new()), "{path:?}");
        assert_eq!(report.verdict, Verdict::Ok, "{path:?}");
    }
}

#[test]
fn a_schedule_tells_what_it_serves() {
    let text = ring().replace(r#"minBytes="0" maxBytes="0""#, r#"minBytes="8" maxBytes="64""#);
    let schedule = parse(text.replace(r#"outofplace="1""#, r#"outofplace="0""#));
    assert_eq!((schedule.name(), schedule.ranks()), ("ring", 4));
    assert_eq!(schedule.collective(), Collective::AllReduce);
    assert_eq!(
        [7, 8, 64, 65].map(|bytes| schedule.accepts_bytes(bytes)),
        [false, true, true, false]
    );
    assert!(schedule.plan(Placement::OutOfPlace).is_none());
    assert!(!schedule.plan(Placement::InPlace).unwrap().folds_in_rank_order());
    assert!(parse(ring()).accepts_bytes(u64::MAX));
}

#[test]
fn a_missing_file_is_one_sentence() {
    let error = Schedule::load(Path::new("absent.xml")).unwrap_err();
    assert!(error.is_unreadable());
    assert!(error.to_string().starts_with("cannot read the schedule absent.xml: No such file"));
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = ring();
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let declared = format!("<?xml version=\"1.0\" encoding=\"UTF-16\"?>\r\n{clean}");
    let last_gpu = clean.rfind("  <gpu").unwrap()..clean.rfind("</algo>").unwrap();
    let mut reordered = clean.replace(&clean[last_gpu.clone()], "");
    reordered.insert_str(clean.find("  <gpu").unwrap(), &clean[last_gpu]);
    let variants: Vec<Vec<u8>> = vec![
        format!("\u{feff}{clean}").into(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', "\r").into(),
        clean.replace('\n', "").into(),
        utf16(&format!("\u{feff}{declared}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{declared}"), u16::to_be_bytes),
        utf16(&clean, u16::to_le_bytes),
        [b"<!-- Ren\xe9 -->", clean.as_bytes()].concat(),
        clean.replace('"', "'").into(),
        clean.replace("/>", "></step>").replace("cnt=\"1\"", "\n\tcnt = \" 1 \"").into(),
        clean.replace(" hasdep=\"0\"", "").replace("<step ", "<step hasdep=\"0\" ").into(),
        clean.replace("<tb ", "<copy><tb/></copy><!-- <tb> --><tb note=\"a &amp; b\" ").into(),
        format!("Writing <algo> for 2 < 4 & <Ref at 0x1>\n<!--\n<algo/>\n-->\n{clean}").into(),
        format!("{clean}\n<!-- end -->\n\n\u{1a}").into(),
        reordered.into(),
    ];
    let expected = digest(&parse(clean));
    for (index, variant) in variants.into_iter().enumerate() {
        assert_eq!(digest(&parse(variant)), expected, "variant {index}");
    }
}

#[test]
fn what_is_written_reads_back_the_same() {
    let named = ring().replace(r#"name="ring""#, r#"name="&lt;a&gt; &amp; &quot;b&quot;""#);
    let (algo, _) = check(&Source::new("ring.xml", named)).schedule.unwrap();
    let again = parse(algo.to_string());
    assert_eq!(again.name(), r#"<a> & "b""#);
    assert_eq!(digest(&again), digest(&parse(ring())));
}
