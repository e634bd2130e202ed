//! The macros in which the table and the constants are written, and what is listed by them. A line of the table is
//!
//! ```text
//! MPI_Name[both](parameter: Type, …) = what it does => where that is stored;
//! ```
//!
//! `[both]` adds the `_c` form, in which `N`, `D` and `A` are wider and `LARGE` is true. Each face says what
//! becomes of a line, by its macros `export!`, `export_undeclared!` and `if_large_counts!`.

pub struct Prototype {
    pub result: &'static str,
    pub name: &'static str,
    /// The name and C type of each parameter.
    pub parameters: Vec<(&'static str, String)>,
}

impl Prototype {
    /// The declarations of the function and of its `PMPI_` form.
    pub fn declarations(&self) -> String {
        let Self { result, name, parameters } = self;
        let declare = |(name, c_type): &(&str, String)| match c_type.contains('@') {
            true => c_type.replace('@', name.trim_start_matches('_')),
            false => format!("{c_type} {}", name.trim_start_matches('_')).replace("* ", "*"),
        };
        let parameters: Vec<String> = parameters.iter().map(declare).collect();
        let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
        format!("{result} {name}({parameters});\n{result} P{name}({parameters});\n")
    }
}

/// What is told of each function of a face. Code is made only for the closures that a listing calls.
pub trait Listing {
    fn add(
        &mut self,
        name: &str,
        address: impl FnOnce() -> usize,
        prototype: impl FnOnce() -> Option<Prototype>,
    );
}

/// Takes the standard's functions, which `mpi.h` declares.
impl Listing for Vec<Prototype> {
    fn add(
        &mut self,
        name: &str,
        _: impl FnOnce() -> usize,
        prototype: impl FnOnce() -> Option<Prototype>,
    ) {
        self.extend(prototype().filter(|_| name.starts_with("MPI_")));
    }
}

/// Finds the first function of a name, in either case.
pub struct Search<'a> {
    pub name: &'a str,
    pub found: Option<usize>,
}

impl<'a> Search<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, found: None }
    }

    #[inline(never)]
    fn consider(&mut self, name: &str, address: usize) {
        if name.eq_ignore_ascii_case(self.name) {
            self.found.get_or_insert(address);
        }
    }
}

impl Listing for Search<'_> {
    #[inline]
    fn add(
        &mut self,
        name: &str,
        address: impl FnOnce() -> usize,
        _: impl FnOnce() -> Option<Prototype>,
    ) {
        self.consider(name, address());
    }
}

/// Defines a function as C calls it, and adds it to the listing `$all`.
macro_rules! define_in_c {
    ($all:ident, $name:ident $suffix:literal, $c:literal, ($($parameter:ident: $type:ty),*) -> $result:ty $body:block) => {{
        extern "C" fn defined($($parameter: $type),*) -> $result $body
        let name = concat!(stringify!($name), $suffix);
        let parameters = || vec![$((stringify!($parameter), <$type>::spelling())),*];
        $all.add(name, || defined as *const () as usize, || Some(Prototype { result: $c, name, parameters: parameters() }));
    }};
}

/// Defines a function that only fails. The caller removes its own arguments, so they need not be declared.
macro_rules! define_undeclared {
    ($all:ident, $name:ident, $answer:expr) => {{
        extern "C" fn defined() -> i32 {
            $answer(stringify!($name))
        }
        $all.add(stringify!($name), || defined as *const () as usize, || None);
    }};
}

macro_rules! entry_points_in_c {
    ($($name:ident $($suffix:literal)?),*) => {
        $(entry_points!(concat!(stringify!($name), $($suffix)?), concat!("P", stringify!($name), $($suffix)?));)*
    };
}

/// The names that compilers use, and the one that the library for `mpi_f08` calls. A name with no
/// underscore at its end is left out: a variable in a program's library may well be called `mpi_comm_size`.
macro_rules! entry_points_in_fortran {
    ($($name:ident),*) => { pastey::paste! {
        $(entry_points!(
            stringify!([<$name:lower _>]), stringify!([<$name:lower __>]),
            stringify!([<p $name:lower _>]), stringify!([<p $name:lower __>]),
            stringify!([<o $name:lower _f>])
        );)*
    }};
}

macro_rules! function {
    ($all:ident $mpi:ident $when:ident [both] $name:ident, $($rest:tt)*) => {{
        function!($all $mpi $when [] $name, $($rest)*);
        if_large_counts! { function!(@form (Count, Aint, Count, true) $all $mpi $when $name "_c", $($rest)*) }
    }};
    ($all:ident $mpi:ident $when:ident [] $name:ident, $($rest:tt)*) => {
        function!(@form (Int, Int, Aint, false) $all $mpi $when $name "", $($rest)*)
    };
    (
        @form ($n:ty, $d:ty, $a:ty, $large:literal) $all:ident $mpi:ident $when:ident $name:ident $suffix:literal,
        ($($parameter:ident: $type:ty),*) $body:expr $(=> $place:expr)?
    ) => {{
        // A count, a displacement among blocks, and a distance in bytes within a datatype.
        #[allow(dead_code)]
        type N = $n;
        #[allow(dead_code)]
        type D = $d;
        #[allow(dead_code)]
        type A = $a;
        #[allow(dead_code)]
        const LARGE: bool = $large;
        export!($all, $name $suffix, "int", ($($parameter: $type),*) -> i32 {
            // Each argument is checked, whether or not the line has a use for it.
            #[allow(unused_variables, clippy::let_unit_value)]
            let body = |$mpi: Mpi| {
                $(let $parameter = $parameter.take($mpi)?;)*
                let result = $body;
                $(let result = $place.store($mpi, result)?;)?
                Ok(result)
            };
            let name = concat!(stringify!($name), $suffix);
            errors::call(name, When::$when, &body, &|_mpi| {
                let blame = None$(.or_else(|| $parameter.blame(_mpi)))*;
                $($parameter.clear();)*
                blame
            })
        });
    }};
}

macro_rules! functions {
    (
        $all:ident, $mpi:ident, $when:ident:
        $($name:ident $([$both:ident])? ($($parameter:ident: $type:ty),* $(,)?) = $body:expr $(=> $place:expr)?;)*
    ) => {$(
        function!($all $mpi $when [$($both)?] $name, ($($parameter: $type),*) $body $(=> $place)?);
    )*};
}

/// For the functions that take no lock: their result is no error code, or any thread may call them.
macro_rules! unlocked {
    ($all:ident: $($name:ident($($parameter:ident: $type:ty),*) -> $result:ty as $c:literal = $body:expr;)*) => {$(
        export!($all, $name "", $c, ($($parameter: $type),*) -> $result { $body });
    )*};
}

/// `$answer` is given the function's name.
macro_rules! undeclared {
    ($all:ident, $answer:expr => $($name:ident)*) => {
        $(export_undeclared!($all, $name, $answer);)*
    };
}

macro_rules! constants {
    ($($c_type:literal { $($name:ident = $value:literal,)* })*) => {
        $($(pub const $name: i32 = $value;)*)*
        /// The name, C type and value of each.
        pub(super) const CONSTANTS: &[(&str, &str, i32)] = &[$($((stringify!($name), $c_type, $name),)*)*];
    };
}

macro_rules! error_classes {
    ($($name:ident = $value:literal $class:ident,)*) => {
        $(pub const $name: i32 = $value;)*
        pub(crate) const ERROR_CLASSES: &[(&str, i32, Class)] = &[$((stringify!($name), $name, Class::$class),)*];
    };
}
