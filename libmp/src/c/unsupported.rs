//! Functions that are exported only so that programs load. Each raises an error that names it.

use super::runtime;
use super::table::export;
use crate::abi::MPI_ERR_UNSUPPORTED_OPERATION;
use crate::error::Error;

fn refuse(function: &str) -> i32 {
    let cause = "cmde does not have this function; its manual lists those that it has";
    runtime::raise(function, None, &Error::new(MPI_ERR_UNSUPPORTED_OPERATION, cause))
}

/// The caller removes its own arguments, so they need not be declared.
macro_rules! unsupported {
    ($($name:ident)*) => {
        $(export!($name() -> i32 { refuse(stringify!($name)) });)*
    };
}

/// Two pointers for graph topologies, which mpi4py binds when it is imported.
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
static MPI_UNWEIGHTED: &i32 = &1;
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
static MPI_WEIGHTS_EMPTY: &i32 = &2;

unsupported! {
    MPI_Accumulate MPI_Add_error_class MPI_Add_error_code MPI_Add_error_string MPI_Bsend
    MPI_Bsend_init MPI_Buffer_attach MPI_Buffer_detach MPI_Cart_coords MPI_Cart_create MPI_Cart_get
    MPI_Cart_map MPI_Cart_rank MPI_Cart_shift MPI_Cart_sub MPI_Cartdim_get MPI_Close_port
    MPI_Comm_accept MPI_Comm_call_errhandler MPI_Comm_connect MPI_Comm_create
    MPI_Comm_create_errhandler MPI_Comm_create_group MPI_Comm_disconnect MPI_Comm_dup_with_info
    MPI_Comm_get_info MPI_Comm_get_name MPI_Comm_group MPI_Comm_idup MPI_Comm_join
    MPI_Comm_remote_group MPI_Comm_remote_size MPI_Comm_set_info MPI_Comm_set_name MPI_Comm_spawn
    MPI_Comm_spawn_multiple MPI_Compare_and_swap MPI_Dims_create MPI_Dist_graph_create
    MPI_Dist_graph_create_adjacent MPI_Dist_graph_neighbors MPI_Dist_graph_neighbors_count
    MPI_Fetch_and_op MPI_File_call_errhandler MPI_File_close MPI_File_create_errhandler
    MPI_File_delete MPI_File_get_amode MPI_File_get_atomicity MPI_File_get_byte_offset
    MPI_File_get_errhandler MPI_File_get_group MPI_File_get_info MPI_File_get_position
    MPI_File_get_position_shared MPI_File_get_size MPI_File_get_type_extent MPI_File_get_view
    MPI_File_iread MPI_File_iread_at MPI_File_iread_shared MPI_File_iwrite MPI_File_iwrite_at
    MPI_File_iwrite_shared MPI_File_open MPI_File_preallocate MPI_File_read MPI_File_read_all
    MPI_File_read_all_begin MPI_File_read_all_end MPI_File_read_at MPI_File_read_at_all
    MPI_File_read_at_all_begin MPI_File_read_at_all_end MPI_File_read_ordered
    MPI_File_read_ordered_begin MPI_File_read_ordered_end MPI_File_read_shared MPI_File_seek
    MPI_File_seek_shared MPI_File_set_atomicity MPI_File_set_errhandler MPI_File_set_info
    MPI_File_set_size MPI_File_set_view MPI_File_sync MPI_File_write MPI_File_write_all
    MPI_File_write_all_begin MPI_File_write_all_end MPI_File_write_at MPI_File_write_at_all
    MPI_File_write_at_all_begin MPI_File_write_at_all_end MPI_File_write_ordered
    MPI_File_write_ordered_begin MPI_File_write_ordered_end MPI_File_write_shared MPI_Get
    MPI_Get_accumulate MPI_Get_address MPI_Get_elements_x MPI_Graph_create MPI_Graph_get
    MPI_Graph_map MPI_Graph_neighbors MPI_Graph_neighbors_count MPI_Graphdims_get
    MPI_Grequest_complete MPI_Grequest_start MPI_Group_compare MPI_Group_difference MPI_Group_excl
    MPI_Group_free MPI_Group_incl MPI_Group_intersection MPI_Group_range_excl MPI_Group_range_incl
    MPI_Group_rank MPI_Group_size MPI_Group_translate_ranks MPI_Group_union MPI_Iallgather
    MPI_Iallgatherv MPI_Iallreduce MPI_Ialltoall MPI_Ialltoallv MPI_Ialltoallw MPI_Ibarrier
    MPI_Ibcast MPI_Ibsend MPI_Iexscan MPI_Igather MPI_Igatherv MPI_Ineighbor_allgather
    MPI_Ineighbor_allgatherv MPI_Ineighbor_alltoall MPI_Ineighbor_alltoallv MPI_Ineighbor_alltoallw
    MPI_Info_create MPI_Info_delete MPI_Info_dup MPI_Info_free MPI_Info_get MPI_Info_get_nkeys
    MPI_Info_get_nthkey MPI_Info_get_valuelen MPI_Info_set MPI_Intercomm_create MPI_Intercomm_merge
    MPI_Ireduce MPI_Ireduce_scatter MPI_Ireduce_scatter_block MPI_Iscan MPI_Iscatter MPI_Iscatterv
    MPI_Lookup_name MPI_Neighbor_allgather MPI_Neighbor_allgatherv MPI_Neighbor_alltoall
    MPI_Neighbor_alltoallv MPI_Neighbor_alltoallw MPI_Op_commutative MPI_Op_create MPI_Op_free
    MPI_Open_port MPI_Pack MPI_Pack_external MPI_Pack_external_size MPI_Pack_size MPI_Pcontrol
    MPI_Publish_name MPI_Put MPI_Raccumulate MPI_Recv_init MPI_Register_datarep MPI_Rget
    MPI_Rget_accumulate MPI_Rput MPI_Rsend_init MPI_Send_init MPI_Ssend_init MPI_Start MPI_Startall
    MPI_Status_set_cancelled MPI_Status_set_elements_x MPI_Type_commit MPI_Type_contiguous
    MPI_Type_create_darray MPI_Type_create_hindexed MPI_Type_create_hindexed_block
    MPI_Type_create_hvector MPI_Type_create_indexed_block MPI_Type_create_keyval
    MPI_Type_create_resized MPI_Type_create_struct MPI_Type_create_subarray MPI_Type_delete_attr
    MPI_Type_dup MPI_Type_free MPI_Type_free_keyval MPI_Type_get_attr MPI_Type_get_contents
    MPI_Type_indexed MPI_Type_match_size MPI_Type_set_attr MPI_Type_set_name MPI_Type_vector
    MPI_Unpack MPI_Unpack_external MPI_Unpublish_name MPI_Win_allocate MPI_Win_allocate_shared
    MPI_Win_attach MPI_Win_call_errhandler MPI_Win_complete MPI_Win_create MPI_Win_create_dynamic
    MPI_Win_create_errhandler MPI_Win_create_keyval MPI_Win_delete_attr MPI_Win_detach MPI_Win_fence
    MPI_Win_flush MPI_Win_flush_all MPI_Win_flush_local MPI_Win_flush_local_all MPI_Win_free
    MPI_Win_free_keyval MPI_Win_get_attr MPI_Win_get_errhandler MPI_Win_get_group MPI_Win_get_info
    MPI_Win_get_name MPI_Win_lock MPI_Win_lock_all MPI_Win_post MPI_Win_set_attr
    MPI_Win_set_errhandler MPI_Win_set_info MPI_Win_set_name MPI_Win_shared_query MPI_Win_start
    MPI_Win_sync MPI_Win_test MPI_Win_unlock MPI_Win_unlock_all MPI_Win_wait
}
