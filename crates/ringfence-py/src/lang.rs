//! The compiler behind `ringfence.lang`.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfence_lang::{Fault, Header, Location, Options, Program, Transfer};
use ringfence_plan::diagnostic::{Diagnostic, Place};
use ringfence_plan::msccl::Protocol;
use ringfence_plan::{Contribution, Source};

/// A file's number and a line.
type Site = (u32, u32);
/// Rank, buffer and index.
type Chunk = (i32, u32, i32);
/// A range's first chunk, and the time at which the reference to it was taken.
type Reference = (Chunk, u32);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Recorder>()
}

fn location((rank, buffer, index): Chunk) -> Location {
    Location { rank, buffer, index }
}

fn pack((file, line): Site) -> ringfence_lang::Site {
    ringfence_lang::site(file, line)
}

/// The Python object that knows the author's files.
struct Sites(Py<PyAny>);

impl Sites {
    fn render(&self, py: Python<'_>, diagnostic: &Diagnostic) -> String {
        ringfence_lang::render(diagnostic, |number| {
            let file = self.0.call_method1(py, "file", (number,));
            let (name, text): (String, String) =
                file.and_then(|f| f.extract(py)).unwrap_or_default();
            Source::new(name, text)
        })
    }

    /// A fault with no place of its own lies at the author's current line.
    fn error(&self, py: Python<'_>, mut fault: Fault) -> PyErr {
        let raise = || {
            if fault.labels.is_empty() {
                let here = self.0.call_method0(py, "here")?.extract(py)?;
                *fault = fault.label(Place::Line(pack(here)), "");
            }
            let error = self.0.call_method1(py, "error", (fault.code, self.render(py, &fault)))?;
            Ok(PyErr::from_value(error.into_bound(py)))
        };
        raise().unwrap_or_else(|error| error)
    }
}

#[pyclass(module = "ringfence._native")]
struct Recorder {
    program: Program,
    sites: Sites,
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(
        py: Python<'_>,
        sites: Py<PyAny>,
        name: String,
        collective: (String, bool, Option<u32>, u32),
        lengths: [u32; 2],
        empty: Vec<(u32, u32)>,
    ) -> PyResult<Self> {
        let (coll, in_place, root, ranks) = collective;
        let site = pack(sites.call_method0(py, "here")?.extract(py)?);
        let header = Header { name, coll, in_place, root, ranks, lengths, site };
        let empty: Vec<_> =
            empty.into_iter().map(|(rank, chunk)| Contribution { rank, chunk }).collect();
        let sites = Sites(sites);
        let program = Program::new(header, &empty).map_err(|fault| sites.error(py, fault))?;
        Ok(Self { program, sites })
    }

    #[staticmethod]
    fn fault(
        py: Python<'_>,
        sites: Py<PyAny>,
        code: &str,
        words: (String, Vec<String>, String),
        site: Option<Site>,
    ) -> PyResult<Py<PyAny>> {
        let codes = ["bad-argument", "no-link", "uninitialized", "wrong-result"];
        let code = codes.into_iter().find(|&known| known == code);
        let code = code.ok_or_else(|| PyValueError::new_err("unknown code"))?;
        let (message, notes, help) = words;
        let mut fault = Diagnostic { notes, ..Diagnostic::error(code, message).help(help) };
        if let Some(site) = site {
            fault = fault.label(Place::Line(pack(site)), "");
        }
        Ok(Sites(sites).error(py, fault.into()).into_value(py).into_any())
    }

    fn add_scratch(&mut self, name: &str) -> u32 {
        self.program.add_scratch(name)
    }

    fn length(&self, rank: i32, buffer: u32) -> u32 {
        self.program.length(rank, buffer)
    }

    fn describe(&self, start: Chunk, size: i32) -> String {
        self.program.describe(location(start), size)
    }

    fn is_written(&self, py: Python<'_>, start: Chunk, size: i32) -> PyResult<bool> {
        self.program.is_written(location(start), size).map_err(|fault| self.sites.error(py, fault))
    }

    fn contents(&self, py: Python<'_>, chunk: Chunk) -> PyResult<Vec<(u32, u32)>> {
        let contents =
            self.program.contents(location(chunk)).map_err(|f| self.sites.error(py, f))?;
        Ok(contents.into_iter().map(|input| (input.rank, input.chunk)).collect())
    }

    fn check_fresh(&mut self, reference: Reference, size: i32, site: Site) {
        self.program.check_fresh(location(reference.0), size, reference.1, pack(site));
    }

    fn record(
        &mut self,
        py: Python<'_>,
        reduces: bool,
        references: (Reference, Reference),
        size: i32,
        route: (i32, i32, i16),
        site: Site,
    ) -> PyResult<u32> {
        let ((source, destination), (sendtb, recvtb, channel)) = (references, route);
        let transfer = Transfer {
            reduces,
            source: location(source.0),
            destination: location(destination.0),
            size,
            blocks: [sendtb, recvtb].map(|block| (block != -1).then_some(block)),
            channel: channel.try_into().ok(),
            site: pack(site),
        };
        let recorded = self.program.record(transfer, [source.1, destination.1]);
        recorded.map(|()| self.program.now()).map_err(|fault| self.sites.error(py, fault))
    }

    fn compile(
        &self,
        py: Python<'_>,
        protocol: &str,
        instances: (u32, bool),
        manual: bool,
        fusion: bool,
        runtime: Option<&str>,
    ) -> PyResult<(Py<PyAny>, Vec<String>)> {
        let protocol = Protocol::NAMES.iter().find(|(name, _)| *name == protocol);
        let options = Options {
            protocol: protocol.ok_or_else(|| PyValueError::new_err("unknown protocol"))?.1,
            instances: instances.0,
            interleaved: instances.1,
            manual,
            fusion,
            runtime: runtime.map(str::parse).transpose().map_err(PyValueError::new_err)?,
        };
        let (xml, warnings) = py.detach(|| {
            let compiled = ringfence_lang::compile(&self.program, &options);
            (compiled.schedule.map(|algo| algo.to_string()), compiled.warnings)
        });
        let outcome = match xml {
            Ok(xml) => xml.into_pyobject(py)?.into_any().unbind(),
            Err(fault) => self.sites.error(py, fault).into_value(py).into_any(),
        };
        Ok((outcome, warnings.iter().map(|warning| self.sites.render(py, warning)).collect()))
    }
}
