//! Sizes such as `past + length` or `div(h + 1, 2)`, in the text that a [`Dim`] displays as.
//!
//! ONNX has only names for sizes. An exported input carries the text as its size's name, marked
//! with [`EXACT`], and the exporter also reads the text to learn which nodes compute the size.

use tindra_ir::Dim;

/// The `denotation` of a size whose name is an expression, or whose value of 0 does not mean that
/// it is free.
pub const EXACT: &str = "TINDRA_EXACT_SIZE";

/// Above what a [`Dim`] can hold. It bounds the depth of all recursion here.
const MOST_FACTORS: usize = 512;
const DEEPEST: usize = 64;

#[derive(Clone, Copy)]
pub enum Function {
    Add,
    Multiply,
    DivideDown,
    Min,
    Max,
    Broadcast,
}

pub enum Expression {
    Number(i64),
    Symbol(String),
    /// The function, folded over one or more operands from the left.
    Apply(Function, Vec<Self>),
}

impl Function {
    pub fn of(self, a: &Dim, b: &Dim) -> Dim {
        match self {
            Self::Add => a + b,
            Self::Multiply => a * b,
            Self::DivideDown => a.div_floor(b),
            Self::Min => a.lesser(b),
            Self::Max => a.greater(b),
            Self::Broadcast => a.broadcast(b).unwrap_or(Dim::UNKNOWN),
        }
    }
}

impl Expression {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parser = Parser {
            rest: text,
            factors: 0,
        };
        let expression = parser.sum(0)?;
        parser.rest.is_empty().then_some(expression)
    }

    pub fn to_dim(&self) -> Dim {
        match self {
            Self::Number(number) => (*number).into(),
            Self::Symbol(name) => Dim::symbol(name),
            Self::Apply(function, operands) => operands
                .iter()
                .map(Self::to_dim)
                .reduce(|a, b| function.of(&a, &b))
                .unwrap_or(Dim::UNKNOWN),
        }
    }
}

/// Parses by recursive descent. The methods' `depth` counts the calls around the text.
struct Parser<'a> {
    rest: &'a str,
    /// How many factors have been read.
    factors: usize,
}

impl<'a> Parser<'a> {
    /// Moves past `token` if it comes next, and tells whether it did.
    fn skip(&mut self, token: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(token) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn word(&mut self) -> &'a str {
        let end = self
            .rest
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        word
    }

    fn sum(&mut self, depth: usize) -> Option<Expression> {
        let mut terms = Vec::new();
        let mut is_negative = self.skip("-");
        loop {
            terms.push(self.product(is_negative, depth)?);
            is_negative = self.skip(" - ");
            if !is_negative && !self.skip(" + ") {
                return Some(Expression::Apply(Function::Add, terms));
            }
        }
    }

    /// A term such as `3`, `n*m` or `2*n`.
    fn product(&mut self, is_negative: bool, depth: usize) -> Option<Expression> {
        let has_number = self.rest.starts_with(|c: char| c.is_ascii_digit());
        let magnitude: i128 = if has_number {
            self.word().parse().ok()?
        } else {
            1
        };
        let coefficient = i64::try_from(if is_negative { -magnitude } else { magnitude }).ok()?;
        let mut factors = if has_number {
            Vec::new()
        } else {
            vec![self.factor(depth)?]
        };
        while self.skip("*") {
            factors.push(self.factor(depth)?);
        }
        if coefficient != 1 || factors.is_empty() {
            factors.push(Expression::Number(coefficient));
        }
        self.factors += factors.len();
        (self.factors <= MOST_FACTORS).then_some(Expression::Apply(Function::Multiply, factors))
    }

    /// A symbol, or a call such as `min(n, 4)`.
    fn factor(&mut self, depth: usize) -> Option<Expression> {
        if self.skip("\"") {
            return self.quoted().map(Expression::Symbol);
        }
        let word = self.word();
        if !self.skip("(") {
            return (!word.is_empty()).then(|| Expression::Symbol(word.to_owned()));
        }
        if depth == DEEPEST {
            return None;
        }
        let function = match word {
            "div" => Function::DivideDown,
            "min" => Function::Min,
            "max" => Function::Max,
            "broadcast" => Function::Broadcast,
            _ => return None,
        };
        let mut operands = vec![self.sum(depth + 1)?];
        while self.skip(", ") {
            operands.push(self.sum(depth + 1)?);
        }
        self.skip(")")
            .then_some(Expression::Apply(function, operands))
    }

    /// The rest of a name in quotes, with Rust's escapes.
    fn quoted(&mut self) -> Option<String> {
        let mut name = String::new();
        let mut characters = self.rest.chars();
        loop {
            match characters.next()? {
                '"' => break,
                '\\' => name.push(unescape(&mut characters)?),
                other => name.push(other),
            }
        }
        self.rest = characters.as_str();
        Some(name)
    }
}

/// Reads what follows a backslash.
fn unescape(characters: &mut std::str::Chars<'_>) -> Option<char> {
    match characters.next()? {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        '0' => Some('\0'),
        'u' => {
            let (digits, rest) = characters.as_str().strip_prefix('{')?.split_once('}')?;
            *characters = rest.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)
        }
        other => Some(other),
    }
}
