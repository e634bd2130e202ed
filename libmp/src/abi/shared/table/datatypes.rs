use super::prelude::*;
use crate::mpi::datatype::arrays::{Distribution, Order};
use crate::mpi::datatype::named::{self, TypeClass};
use crate::mpi::datatype::pack::{self, Packing};
use crate::mpi::datatype::recipe::{self, Combiner, Recipe};
use crate::mpi::{Numbers, Shared, datatype};

type Old = Valid<Datatype>;
type Made = New<Datatype>;
type Held = Shared<Datatype>;

/// Begins a recipe whose first argument says how long its arrays are.
fn listed(combiner: Combiner, is_large: bool, count: i64, lengths: Numbers) -> Result<Recipe> {
    Ok(Recipe::new(combiner, is_large).counts([count]).counts(lengths.read(checked(count)?)?))
}

pub fn hvector(is_large: bool, [count, length, stride]: [i64; 3], old: Held) -> Result<Held> {
    Recipe::new(Combiner::Hvector, is_large).counts([count, length]).addresses([stride]).of([old])
}

pub fn hindexed(
    is_large: bool,
    count: i64,
    [lengths, at]: [Numbers; 2],
    old: Held,
) -> Result<Held> {
    let recipe = listed(Combiner::Hindexed, is_large, count, lengths)?;
    recipe.addresses(at.read(checked(count)?)?).of([old])
}

pub fn structure(
    mpi: Mpi,
    is_large: bool,
    count: i64,
    [lengths, at]: [Numbers; 2],
    types: List<Type>,
) -> Result<Held> {
    let types =
        (0..checked(count)?).map(|index| mpi.get(types.id(index)?)).collect::<Result<Vec<_>>>()?;
    listed(Combiner::Struct, is_large, count, lengths)?.addresses(at.read(types.len())?).of(types)
}

fn ordering(order: i64) -> Option<Order> {
    match order as i32 {
        MPI_ORDER_C => Some(Order::C),
        MPI_ORDER_FORTRAN => Some(Order::Fortran),
        _ => None,
    }
}

fn distribution((&way, &length): (&i64, &i64)) -> Option<Distribution> {
    let length = (length != MPI_DISTRIBUTE_DFLT_DARG.into()).then_some(length);
    match way as i32 {
        MPI_DISTRIBUTE_NONE => Some(Distribution::Whole),
        MPI_DISTRIBUTE_BLOCK => Some(Distribution::Block(length)),
        MPI_DISTRIBUTE_CYCLIC => Some(Distribution::Cyclic(length)),
        _ => None,
    }
}

fn match_size(class: i32, size: i32) -> Result<Id<Datatype>> {
    let found = match class {
        MPI_TYPECLASS_INTEGER => named::match_size(TypeClass::Integer, size),
        MPI_TYPECLASS_REAL => named::match_size(TypeClass::Real, size),
        MPI_TYPECLASS_COMPLEX => named::match_size(TypeClass::Complex, size),
        _ => None,
    };
    let missing = || error!(Argument, "no datatype of class {class} has {size} bytes");
    Ok(found.ok_or_else(missing)?.id())
}

pub fn list(all: &mut impl Listing) {
    functions! { all, mpi, Initialized:
        MPI_Type_contiguous[both](count: N, oldtype: Old, newtype: Made)
            = recipe::contiguous(LARGE, count, oldtype)? => newtype;
        MPI_Type_vector[both](count: N, length: N, stride: N, oldtype: Old, newtype: Made)
            = Recipe::new(Combiner::Vector, LARGE).counts([count, length]).counts([stride]).of([oldtype])? => newtype;
        MPI_Type_create_hvector[both](count: N, length: N, stride: A, oldtype: Old, newtype: Made)
            = hvector(LARGE, [count, length, stride], oldtype)? => newtype;
        MPI_Type_indexed[both](count: N, lengths: Const<N>, displs: Const<N>, oldtype: Old, newtype: Made)
            = listed(Combiner::Indexed, LARGE, count, lengths)?.counts(displs.read(checked(count)?)?).of([oldtype])?
            => newtype;
        MPI_Type_create_hindexed[both](count: N, lengths: Const<N>, displs: Const<A>, oldtype: Old, newtype: Made)
            = hindexed(LARGE, count, [lengths, displs], oldtype)? => newtype;
        MPI_Type_create_indexed_block[both](count: N, length: N, displs: Const<N>, oldtype: Old, newtype: Made)
            = Recipe::new(Combiner::IndexedBlock, LARGE).counts([count]).counts([length])
                .counts(displs.read(checked(count)?)?).of([oldtype])? => newtype;
        MPI_Type_create_hindexed_block[both](count: N, length: N, displs: Const<A>, oldtype: Old, newtype: Made)
            = Recipe::new(Combiner::HindexedBlock, LARGE).counts([count]).counts([length])
                .addresses(displs.read(checked(count)?)?).of([oldtype])? => newtype;
        MPI_Type_create_struct[both](count: N, lengths: Const<N>, displs: Const<A>, types: Const<Type>, newtype: Made)
            = structure(mpi, LARGE, count, [lengths, displs], types)? => newtype;
        MPI_Type_create_subarray[both](
            ndims: Int, sizes: Const<N>, subsizes: Const<N>, starts: Const<N>, order: Int, oldtype: Old, newtype: Made
        ) = {
            let read = |numbers: Numbers| numbers.read(checked(ndims)?);
            Recipe::new(Combiner::Subarray, LARGE).arranged(ordering(order), Vec::new()).integers([ndims])
                .counts(read(sizes)?).counts(read(subsizes)?).counts(read(starts)?).integers([order]).of([oldtype])?
        } => newtype;
        MPI_Type_create_darray[both](
            size: Int, rank: Int, ndims: Int, gsizes: Const<N>, distribs: Const<Int>, dargs: Const<Int>,
            psizes: Const<Int>, order: Int, oldtype: Old, newtype: Made
        ) = {
            let read = |numbers: Numbers| numbers.read(checked(ndims)?);
            let (ways, lengths) = (read(distribs)?, read(dargs)?);
            Recipe::new(Combiner::Darray, LARGE)
                .arranged(ordering(order), ways.iter().zip(&lengths).map(distribution).collect())
                .integers([size, rank, ndims]).counts(read(gsizes)?).integers(ways).integers(lengths)
                .integers(read(psizes)?).integers([order]).of([oldtype])?
        } => newtype;
        MPI_Type_create_resized[both](oldtype: Old, lb: A, extent: A, newtype: Made)
            = Recipe::new(Combiner::Resized, LARGE).addresses([lb, extent]).of([oldtype])? => newtype;
        MPI_Type_create_f90_integer(range: i32, newtype: Made)
            = recipe::fortran_kind(mpi, Combiner::F90Integer, &[range])? => newtype;
        MPI_Type_create_f90_real(digits: i32, range: i32, newtype: Made)
            = recipe::fortran_kind(mpi, Combiner::F90Real, &[digits, range])? => newtype;
        MPI_Type_create_f90_complex(digits: i32, range: i32, newtype: Made)
            = recipe::fortran_kind(mpi, Combiner::F90Complex, &[digits, range])? => newtype;
        MPI_Type_match_size(typeclass: i32, size: i32, datatype: Made) = match_size(typeclass, size)? => datatype;
        MPI_Type_get_value_index(value: Old, place: Old, pair: Made) = named::value_index(&value, &place) => pair;
        MPI_Type_dup(oldtype: Old, newtype: Made) = datatype::duplicate(mpi, oldtype)? => newtype;
        MPI_Type_commit(datatype: InOut<Type>) = mpi.get(datatype.id())?.commit();
        MPI_Type_free(datatype: InOut<Type>) = datatype::free(mpi, datatype.id())? => datatype;

        MPI_Type_size[both](datatype: Old, size: Out<N>) = datatype.layout.size => size;
        MPI_Type_size_x(datatype: Old, size: Out<Count>) = datatype.layout.size => size;
        MPI_Type_get_extent[both](datatype: Old, lb: Out<A>, extent: Out<A>) = datatype.extent() => (lb, extent);
        MPI_Type_get_extent_x(datatype: Old, lb: Out<Count>, extent: Out<Count>) = datatype.extent() => (lb, extent);
        MPI_Type_get_true_extent[both](datatype: Old, lb: Out<A>, extent: Out<A>) = datatype.true_extent() => (lb, extent);
        MPI_Type_get_true_extent_x(datatype: Old, lb: Out<Count>, extent: Out<Count>)
            = datatype.true_extent() => (lb, extent);
        MPI_Type_get_envelope(datatype: Old, integers: Out<i32>, addresses: Out<i32>, types: Out<i32>, combiner: Out<i32>)
            = recipe::envelope(&datatype, false).map(|all| (all.0, all.1, all.3, all.4))?
            => (integers, addresses, types, combiner);
        MPI_Type_get_envelope_c(
            datatype: Old, integers: Out<Count>, addresses: Out<Count>, counts: Out<Count>, types: Out<Count>,
            combiner: Out<i32>
        ) = recipe::envelope(&datatype, true)? => (integers, addresses, counts, types, combiner);
        MPI_Type_get_contents(
            datatype: Old, max_integers: Int, max_addresses: Int, max_types: Int,
            integers: List<Int>, addresses: List<Aint>, types: List<Type>
        ) = recipe::contents(mpi, &datatype, &[(integers, max_integers), (addresses, max_addresses)], (types, max_types))?;
        MPI_Type_get_contents_c(
            datatype: Old, max_integers: Count, max_addresses: Count, max_counts: Count, max_types: Count,
            integers: List<Int>, addresses: List<Aint>, counts: List<Count>, types: List<Type>
        ) = {
            let numbers = [(integers, max_integers), (addresses, max_addresses), (counts, max_counts)];
            recipe::contents(mpi, &datatype, &numbers, (types, max_types))?
        };

        MPI_Pack[both](inbuf: Input, count: N, datatype: Type, base: Output, size: N, position: InOut<N>, comm: Comm) = {
            let to = Packing { base, size, position: position.get().take(mpi)? };
            pack::pack(&Given(inbuf, count, datatype).check(mpi)?, to)?
        } => position;
        MPI_Unpack[both](base: Input, size: N, position: InOut<N>, outbuf: Output, count: N, datatype: Type, comm: Comm) = {
            let from = Packing { base, size, position: position.get().take(mpi)? };
            pack::unpack(from, &Given(outbuf, count, datatype).check(mpi)?)?
        } => position;
        MPI_Pack_size[both](count: N, datatype: Old, comm: Comm, size: Out<N>) = pack::size(count, &datatype)? => size;
        MPI_Pack_external[both](
            datarep: Str, inbuf: Input, count: N, datatype: Type, base: Output, size: A, position: InOut<A>
        ) = {
            let to = Packing { base, size, position: position.get().0 };
            pack::pack_external(&datarep, &Given(inbuf, count, datatype).check(mpi)?, to)?
        } => position;
        MPI_Unpack_external[both](
            datarep: Str, base: Input, size: A, position: InOut<A>, outbuf: Output, count: N, datatype: Type
        ) = {
            let from = Packing { base, size, position: position.get().0 };
            pack::unpack_external(&datarep, from, &Given(outbuf, count, datatype).check(mpi)?)?
        } => position;
        MPI_Pack_external_size[both](datarep: Str, count: N, datatype: Old, size: Out<A>)
            = pack::external_size(&datarep, count, &datatype)? => size;

        // MPI 3 has removed these, and neither MPICH nor Open MPI has.
        MPI_Type_hvector(count: Int, length: Int, stride: Aint, oldtype: Old, newtype: Made)
            = hvector(false, [count, length, stride], oldtype)? => newtype;
        MPI_Type_hindexed(count: Int, lengths: List<Int>, displs: List<Aint>, oldtype: Old, newtype: Made)
            = hindexed(false, count, [lengths, displs], oldtype)? => newtype;
        MPI_Type_struct(count: Int, lengths: List<Int>, displs: List<Aint>, types: List<Type>, newtype: Made)
            = structure(mpi, false, count, [lengths, displs], types)? => newtype;
        MPI_Type_extent(datatype: Old, extent: Out<Aint>) = datatype.layout.extent() => extent;
        MPI_Type_lb(datatype: Old, lb: Out<Aint>) = datatype.layout.bounds.start => lb;
        MPI_Type_ub(datatype: Old, ub: Out<Aint>) = datatype.layout.bounds.end => ub;
    }
    functions! { all, mpi, Always:
        MPI_Get_address(location: Input, address: Out<Aint>) = location.value() => address;
        MPI_Address(location: Output, address: Out<Aint>) = location.value() => address;
    }
    unlocked! { all:
        MPI_Aint_add(base: Aint, disp: Aint) -> i64 as "MPI_Aint" = base.0.wrapping_add(disp.0);
        MPI_Aint_diff(first: Aint, second: Aint) -> i64 as "MPI_Aint" = first.0.wrapping_sub(second.0);
    }
}
