//! Open MPI's predefined objects. In C a handle is the object's address, and in Fortran its number.

/// Gives the macro `$then` each kind with its size in bytes, which must be exact, since programs copy the
/// objects. Each object has its name in the standard, its symbol, its number and its id.
/// The null object is first. Of two with one id, the program is given the first.
macro_rules! with_objects {
    ($then:ident) => {
        $then! {
            Communicator 512 {
                MPI_COMM_NULL ompi_mpi_comm_null 2 Id::NULL,
                MPI_COMM_WORLD ompi_mpi_comm_world 0 Id::WORLD,
                MPI_COMM_SELF ompi_mpi_comm_self 1 Id::SELF,
            }
            Group 256 {
                MPI_GROUP_NULL ompi_mpi_group_null 0 Id::NULL,
                MPI_GROUP_EMPTY ompi_mpi_group_empty 1 Id::EMPTY,
            }
            Request 256 {
                MPI_REQUEST_NULL ompi_request_null 0 Id::NULL,
            }
            Message 256 {
                MPI_MESSAGE_NULL ompi_message_null 0 Id::NULL,
                MPI_MESSAGE_NO_PROC ompi_message_no_proc 1 Id::NO_PEER,
            }
            Info 256 {
                MPI_INFO_NULL ompi_mpi_info_null 0 Id::NULL,
                MPI_INFO_ENV ompi_mpi_info_env 1 Id::ENVIRONMENT,
            }
            Window 512 {
                MPI_WIN_NULL ompi_mpi_win_null 0 Id::NULL,
            }
            File 1536 {
                MPI_FILE_NULL ompi_mpi_file_null 0 Id::NULL,
            }
            MpiSession 512 {
                MPI_SESSION_NULL ompi_mpi_instance_null 0 Id::NULL,
            }
            Errhandler 1024 {
                MPI_ERRHANDLER_NULL ompi_mpi_errhandler_null 0 Id::NULL,
                MPI_ERRORS_ARE_FATAL ompi_mpi_errors_are_fatal 1 Id::FATAL,
                MPI_ERRORS_RETURN ompi_mpi_errors_return 2 Id::RETURN,
                MPI_ERRORS_ABORT ompi_mpi_errors_abort 3 Id::ABORT,
                // No exception can pass through this library, and the C++ bindings ignore a code.
                ERRORS_THROW_EXCEPTIONS ompi_mpi_errors_throw_exceptions 1 Id::FATAL,
            }
            Operation 2048 {
                MPI_OP_NULL ompi_mpi_op_null 0 Id::NULL,
                MPI_MAX ompi_mpi_op_max 1 Operator::Max.id(),
                MPI_MIN ompi_mpi_op_min 2 Operator::Min.id(),
                MPI_SUM ompi_mpi_op_sum 3 Operator::Sum.id(),
                MPI_PROD ompi_mpi_op_prod 4 Operator::Product.id(),
                MPI_LAND ompi_mpi_op_land 5 Operator::And.id(),
                MPI_BAND ompi_mpi_op_band 6 Operator::BitAnd.id(),
                MPI_LOR ompi_mpi_op_lor 7 Operator::Or.id(),
                MPI_BOR ompi_mpi_op_bor 8 Operator::BitOr.id(),
                MPI_LXOR ompi_mpi_op_lxor 9 Operator::Xor.id(),
                MPI_BXOR ompi_mpi_op_bxor 10 Operator::BitXor.id(),
                MPI_MAXLOC ompi_mpi_op_maxloc 11 Operator::MaxLocation.id(),
                MPI_MINLOC ompi_mpi_op_minloc 12 Operator::MinLocation.id(),
                MPI_REPLACE ompi_mpi_op_replace 13 Operator::Replace.id(),
                MPI_NO_OP ompi_mpi_op_no_op 14 Operator::Keep.id(),
            }
            Datatype 512 {
                MPI_DATATYPE_NULL ompi_mpi_datatype_null 0 Id::NULL,
                MPI_BYTE ompi_mpi_byte 1 Named::Byte.id(),
                MPI_PACKED ompi_mpi_packed 2 Named::Packed.id(),
                MPI_UB ompi_mpi_ub 3 Id::UPPER_BOUND,
                MPI_LB ompi_mpi_lb 4 Id::LOWER_BOUND,
                MPI_CHARACTER ompi_mpi_character 5 Named::Character.id(),
                MPI_LOGICAL ompi_mpi_logical 6 Named::Logical.id(),
                MPI_INTEGER ompi_mpi_integer 7 Named::Integer.id(),
                MPI_INTEGER1 ompi_mpi_integer1 8 Named::Integer1.id(),
                MPI_INTEGER2 ompi_mpi_integer2 9 Named::Integer2.id(),
                MPI_INTEGER4 ompi_mpi_integer4 10 Named::Integer4.id(),
                MPI_INTEGER8 ompi_mpi_integer8 11 Named::Integer8.id(),
                MPI_INTEGER16 ompi_mpi_integer16 12 Named::Integer16.id(),
                MPI_REAL ompi_mpi_real 13 Named::Real.id(),
                MPI_REAL4 ompi_mpi_real4 14 Named::Real4.id(),
                MPI_REAL8 ompi_mpi_real8 15 Named::Real8.id(),
                MPI_REAL16 ompi_mpi_real16 16 Named::Real16.id(),
                MPI_DOUBLE_PRECISION ompi_mpi_dblprec 17 Named::DoublePrecision.id(),
                MPI_COMPLEX ompi_mpi_cplex 18 Named::Complex.id(),
                MPI_COMPLEX8 ompi_mpi_complex8 19 Named::Complex8.id(),
                MPI_COMPLEX16 ompi_mpi_complex16 20 Named::Complex16.id(),
                MPI_COMPLEX32 ompi_mpi_complex32 21 Named::Complex32.id(),
                MPI_DOUBLE_COMPLEX ompi_mpi_dblcplex 22 Named::DoubleComplex.id(),
                MPI_2REAL ompi_mpi_2real 23 Named::TwoReal.id(),
                MPI_2DOUBLE_PRECISION ompi_mpi_2dblprec 24 Named::TwoDoublePrecision.id(),
                MPI_2INTEGER ompi_mpi_2integer 25 Named::TwoInteger.id(),
                MPI_2COMPLEX ompi_mpi_2cplex 26 Named::TwoComplex.id(),
                MPI_2DOUBLE_COMPLEX ompi_mpi_2dblcplex 27 Named::TwoDoubleComplex.id(),
                MPI_REAL2 ompi_mpi_real2 28 Named::Real2.id(),
                MPI_LOGICAL1 ompi_mpi_logical1 29 Named::Logical1.id(),
                MPI_LOGICAL2 ompi_mpi_logical2 30 Named::Logical2.id(),
                MPI_LOGICAL4 ompi_mpi_logical4 31 Named::Logical4.id(),
                MPI_LOGICAL8 ompi_mpi_logical8 32 Named::Logical8.id(),
                MPI_WCHAR ompi_mpi_wchar 33 Named::Wchar.id(),
                MPI_CHAR ompi_mpi_char 34 Named::Char.id(),
                MPI_UNSIGNED_CHAR ompi_mpi_unsigned_char 35 Named::UnsignedChar.id(),
                MPI_SIGNED_CHAR ompi_mpi_signed_char 36 Named::SignedChar.id(),
                MPI_SHORT ompi_mpi_short 37 Named::Short.id(),
                MPI_UNSIGNED_SHORT ompi_mpi_unsigned_short 38 Named::UnsignedShort.id(),
                MPI_INT ompi_mpi_int 39 Named::Int.id(),
                MPI_UNSIGNED ompi_mpi_unsigned 40 Named::Unsigned.id(),
                MPI_LONG ompi_mpi_long 41 Named::Long.id(),
                MPI_UNSIGNED_LONG ompi_mpi_unsigned_long 42 Named::UnsignedLong.id(),
                MPI_LONG_LONG_INT ompi_mpi_long_long_int 43 Named::LongLongInt.id(),
                MPI_UNSIGNED_LONG_LONG ompi_mpi_unsigned_long_long 44 Named::UnsignedLongLong.id(),
                MPI_FLOAT ompi_mpi_float 45 Named::Float.id(),
                MPI_DOUBLE ompi_mpi_double 46 Named::Double.id(),
                MPI_LONG_DOUBLE ompi_mpi_long_double 47 Named::LongDouble.id(),
                MPI_FLOAT_INT ompi_mpi_float_int 48 Named::FloatInt.id(),
                MPI_DOUBLE_INT ompi_mpi_double_int 49 Named::DoubleInt.id(),
                MPI_LONG_DOUBLE_INT ompi_mpi_longdbl_int 50 Named::LongDoubleInt.id(),
                MPI_LONG_INT ompi_mpi_long_int 51 Named::LongInt.id(),
                MPI_2INT ompi_mpi_2int 52 Named::TwoInt.id(),
                MPI_SHORT_INT ompi_mpi_short_int 53 Named::ShortInt.id(),
                MPI_CXX_BOOL ompi_mpi_cxx_bool 54 Named::CxxBool.id(),
                MPI_CXX_FLOAT_COMPLEX ompi_mpi_cxx_cplex 55 Named::CxxFloatComplex.id(),
                MPI_CXX_DOUBLE_COMPLEX ompi_mpi_cxx_dblcplex 56 Named::CxxDoubleComplex.id(),
                MPI_CXX_LONG_DOUBLE_COMPLEX ompi_mpi_cxx_ldblcplex 57 Named::CxxLongDoubleComplex.id(),
                MPI_INT8_T ompi_mpi_int8_t 58 Named::Int8.id(),
                MPI_UINT8_T ompi_mpi_uint8_t 59 Named::Uint8.id(),
                MPI_INT16_T ompi_mpi_int16_t 60 Named::Int16.id(),
                MPI_UINT16_T ompi_mpi_uint16_t 61 Named::Uint16.id(),
                MPI_INT32_T ompi_mpi_int32_t 62 Named::Int32.id(),
                MPI_UINT32_T ompi_mpi_uint32_t 63 Named::Uint32.id(),
                MPI_INT64_T ompi_mpi_int64_t 64 Named::Int64.id(),
                MPI_UINT64_T ompi_mpi_uint64_t 65 Named::Uint64.id(),
                MPI_AINT ompi_mpi_aint 66 Named::Aint.id(),
                MPI_OFFSET ompi_mpi_offset 67 Named::Offset.id(),
                MPI_C_BOOL ompi_mpi_c_bool 68 Named::CBool.id(),
                MPI_C_COMPLEX ompi_mpi_c_float_complex 69 Named::CComplex.id(),
                MPI_C_DOUBLE_COMPLEX ompi_mpi_c_double_complex 70 Named::CDoubleComplex.id(),
                MPI_C_LONG_DOUBLE_COMPLEX ompi_mpi_c_long_double_complex 71 Named::CLongDoubleComplex.id(),
                MPI_COUNT ompi_mpi_count 72 Named::Count.id(),
                MPI_COMPLEX4 ompi_mpi_complex4 73 Named::Complex4.id(),
                MPIX_SHORT_FLOAT ompi_mpi_short_float 74 Named::CFloat16.id(),
                MPIX_C_SHORT_FLOAT_COMPLEX ompi_mpi_c_short_float_complex 73 Named::Complex4.id(),
                MPIX_CXX_SHORT_FLOAT_COMPLEX ompi_mpi_cxx_sfltcplex 73 Named::Complex4.id(),
            }
        }
    };
}
