//! Writes MSCCL XML.

use std::fmt::{self, Display};

use super::{Algo, Instruction};
use crate::diagnostic::printable;

impl Display for Algo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let escaped = |text: &str| quick_xml::escape::escape(printable(text)).into_owned();
        f.write_str("<algo")?;
        if let Some(name) = &self.name {
            write!(f, r#" name="{}""#, escaped(name))?;
        }
        write!(f, r#" proto="{}" nchannels="{}""#, self.protocol.name(), self.channels)?;
        write!(f, r#" nchunksperloop="{}" ngpus="{}""#, self.chunks, self.gpus.len())?;
        write!(f, r#" coll="{}" inplace="{}""#, escaped(&self.coll), u8::from(self.in_place))?;
        for (name, value) in [
            ("outofplace", self.out_of_place.map(u64::from)),
            ("minBytes", self.min_bytes),
            ("maxBytes", self.max_bytes),
        ] {
            value.map_or(Ok(()), |value| write!(f, r#" {name}="{value}""#))?;
        }
        writeln!(f, ">")?;
        for (id, gpu) in self.gpus.iter().enumerate() {
            let [i, o, s] = gpu.chunks;
            writeln!(f, r#"  <gpu id="{id}" i_chunks="{i}" o_chunks="{o}" s_chunks="{s}">"#)?;
            for block in &self.blocks[gpu.blocks.clone()] {
                let (id, chan) = (block.id, block.channel);
                let (send, recv) = (or_none(block.send), or_none(block.recv));
                writeln!(f, r#"    <tb id="{id}" send="{send}" recv="{recv}" chan="{chan}">"#)?;
                for (index, step) in self.steps[block.steps.clone()].iter().enumerate() {
                    write_step(f, index, step)?;
                }
                writeln!(f, "    </tb>")?;
            }
            writeln!(f, "  </gpu>")?;
        }
        writeln!(f, "</algo>")
    }
}

fn write_step(f: &mut fmt::Formatter, index: usize, step: &Instruction) -> fmt::Result {
    write!(f, r#"      <step s="{index}" type="{}""#, step.kind.name())?;
    for (end, operand) in [("src", step.source), ("dst", step.destination)] {
        write!(f, r#" {end}buf="{}" {end}off="{}""#, operand.buffer_name(), operand.offset)?;
    }
    let depid = or_none(step.dependency.map(|dependency| dependency.block));
    let deps = or_none(step.dependency.map(|dependency| dependency.step));
    let (cnt, hasdep) = (step.count, u8::from(step.reports));
    writeln!(f, r#" cnt="{cnt}" depid="{depid}" deps="{deps}" hasdep="{hasdep}"/>"#)
}

fn or_none(index: Option<u32>) -> i64 {
    index.map_or(-1, i64::from)
}
