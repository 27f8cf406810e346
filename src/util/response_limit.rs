//! Limits the size of a server's response. Parsed JSON can take a thousand times its bytes, so values are counted too.

const MAX_ITEMS: usize = 20_000;
const MAX_LISTED_OBJECTS: usize = 100_000;
const MAX_OBJECTS: usize = 200_000;
const MAX_VALUES: usize = 2_000_000;

/// A response is over a limit, which is given as a number and its unit.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the answer is over the limit of {0} {1}")]
pub struct ResponseTooLarge(usize, &'static str);

/// Counts a response as it arrives.
#[derive(Default)]
pub struct ResponseLimit {
    max_mebibytes: usize,
    /// The limits are for each line, as in a watch.
    is_stream: bool,
    counts_only_bytes: bool,
    bytes: usize,
    /// The objects in a list at the top, such as `items`.
    items: usize,
    listed_objects: usize,
    /// The objects that have at least one key.
    objects: usize,
    values: usize,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    /// The last byte outside a string, other than white space.
    previous: u8,
}

impl ResponseLimit {
    pub fn new(max_mebibytes: usize, is_stream: bool) -> Self {
        Self { max_mebibytes, is_stream, ..Self::default() }
    }

    /// For a response of which only a few fields are kept when it is parsed.
    pub fn of_bytes(max_mebibytes: usize) -> Self {
        Self { max_mebibytes, counts_only_bytes: true, ..Self::default() }
    }

    pub fn add(&mut self, chunk: &[u8]) -> Result<(), ResponseTooLarge> {
        if self.counts_only_bytes {
            self.bytes += chunk.len();
            return self.check();
        }
        for byte in chunk {
            if *byte == b'\n' && self.is_stream {
                self.check()?;
                *self = Self::new(self.max_mebibytes, true);
            } else {
                self.count(*byte);
            }
        }
        self.check()
    }

    fn count(&mut self, byte: u8) {
        self.bytes += 1;
        if self.is_in_string {
            self.is_in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
            return;
        }
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => return,
            b'"' => {
                self.is_in_string = true;
                self.objects += usize::from(self.previous == b'{');
            }
            b'{' => {
                let is_listed = matches!(self.previous, b'[' | b',');
                self.listed_objects += usize::from(is_listed);
                self.items += usize::from(is_listed && self.depth <= 2);
                self.depth += 1;
            }
            b'[' => {
                self.values += 4;
                self.depth += 1;
            }
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            b',' => self.values += 1,
            _ => {}
        }
        self.previous = byte;
    }

    fn check(&self) -> Result<(), ResponseTooLarge> {
        let counts = [
            (self.bytes.div_ceil(1 << 20), self.max_mebibytes, "MiB"),
            (self.items, MAX_ITEMS, "items"),
            (self.listed_objects, MAX_LISTED_OBJECTS, "objects in lists"),
            (self.objects, MAX_OBJECTS, "objects"),
            (self.values, MAX_VALUES, "values"),
        ];
        match counts.into_iter().find(|(count, limit, _)| count > limit) {
            Some((_, limit, unit)) => Err(ResponseTooLarge(limit, unit)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_that_is_large_once_parsed_is_refused_and_strings_count_only_as_bytes() {
        let take =
            |is_stream, text: String| ResponseLimit::new(2, is_stream).add(text.as_bytes()).map_err(|error| error.1);
        assert_eq!(take(false, format!(r#"{{"items": [{}"#, "{}, ".repeat(20_001))), Err("items"));
        assert_eq!(take(false, format!(r#"{{"a": {{"b": [{}"#, "{},".repeat(100_001))), Err("objects in lists"));
        assert_eq!(take(false, format!("{{{}", r#""a":{"b":0},"#.repeat(100))), Ok(()));
        assert_eq!(take(false, format!(r#"{{"a": "\"{}"}}"#, "{},".repeat(200_000))), Ok(()));
        assert_eq!(take(false, "x".repeat(1 << 20) + "\n" + &"x".repeat(1 << 20)), Err("MiB"));
        assert_eq!(take(true, "x".repeat(1 << 20) + "\n" + &"x".repeat(1 << 20)), Ok(()));
    }
}
