//! Pieces of a picture.

use ringfence_plan::diagnostic::printable;

/// SVG elements that fit a box of this size.
#[derive(Default)]
pub struct Panel {
    pub width: usize,
    pub height: usize,
    pub body: String,
}

impl Panel {
    pub fn add(&mut self, element: impl AsRef<str>) {
        self.body.push_str(element.as_ref());
        self.body.push('\n');
    }

    pub fn text(&mut self, class: &str, (x, y): (usize, usize), text: &str) {
        self.add(format!(r#"<text class="{class}" x="{x}" y="{y}">{}</text>"#, escape(text)));
    }

    /// Puts another panel below what is there.
    pub fn stack(&mut self, below: &Self) {
        self.add(format!(r#"<g transform="translate(0 {})">{}</g>"#, self.height, below.body));
        (self.width, self.height) = (self.width.max(below.width), self.height + below.height);
    }

    pub fn element(&self) -> String {
        let Self { width, height, body } = self;
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">{body}</svg>"#
        )
    }
}

/// One line of anyone's text, for an element's content in HTML or XML.
pub fn escape(text: &str) -> String {
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
