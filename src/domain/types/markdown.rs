//! Text for the Markdown of a pull request.

use super::wait::one_line;

/// Escapes text so that it cannot become a link, an HTML tag, a mention or the end of a table cell.
pub fn escape_markdown(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '~' | '&' | '$' => format!("\\{c}"),
        '@' | '#' => format!("{c}\u{200b}"),
        _ => c.to_string(),
    };
    one_line(text).chars().map(escape).collect::<String>().replace("://", ":\u{200b}//").replace("www.", "www\u{200b}.")
}
