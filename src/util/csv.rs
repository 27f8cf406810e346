//! Writes CSV whose cells a spreadsheet does not run as formulas.

use std::{borrow::Cow, io};

/// A spreadsheet takes a cell that starts with one of these for a formula, also after white space.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// Writes rows of text.
pub struct CsvWriter<W: io::Write>(csv::Writer<W>);

impl<W: io::Write> CsvWriter<W> {
    pub fn new(output: W) -> Self {
        // With quotes, a spreadsheet that splits at `;` cannot start a new cell inside a text.
        Self(csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(output))
    }

    pub fn write_row<T: AsRef<str>>(&mut self, cells: &[T]) -> io::Result<()> {
        for cell in cells {
            self.0.write_field(as_text(cell.as_ref()).as_bytes())?;
        }
        Ok(self.0.write_record(None::<&[u8]>)?)
    }

    pub fn finish(self) -> io::Result<W> {
        self.0.into_inner().map_err(csv::IntoInnerError::into_error)
    }
}

fn as_text(cell: &str) -> Cow<'_, str> {
    if cell.trim_start().starts_with(FORMULA_STARTS) || cell.starts_with(['\t', '\r']) {
        Cow::Owned(format!("'{cell}"))
    } else {
        Cow::Borrowed(cell)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_cannot_become_a_formula_or_two_cells() {
        let mut writer = CsvWriter::new(Vec::new());
        writer.write_row(&["=1+1", " @x", "-2", "a;=b", "say \"hi\"", "1.2.3"]).unwrap();
        let expected = r#""'=1+1","' @x","'-2","a;=b","say ""hi""","1.2.3""#;
        assert_eq!(String::from_utf8(writer.finish().unwrap()).unwrap().trim_end(), expected);
    }
}
