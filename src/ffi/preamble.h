/* The C API of Coaster. Generated from src/ffi by build.rs; do not edit.
 *
 * Rules for every function:
 *  - On failure it sets a message, adopts nothing, and leaves its out-parameters untouched. A
 *    transfer that fails on its arguments writes nothing. A free that reports a failed write-back
 *    has still freed its handle.
 *  - Any thread may call it, but not from a driver's callback or a native kernel. It leaves the
 *    thread's current CUDA context as it was. Frees also work while the process exits.
 *  - Results are as if all work ran in the order of the calls. Streams only let independent work
 *    overlap; the library inserts every wait that the data needs, and may block to do so.
 *  - A stream argument of CO_BLOCKING means: return when the work is done. Any other stream must be
 *    on the device of one of the operands.
 *  - It harms no CUDA graph capture. On a capturing stream, co_mem_as_cuda and the copies, fills and
 *    launches that need only device or pinned memory are recorded; other work is CO_ERR_UNSUPPORTED.
 *  - Background work that fails is reported once by a synchronize, and by each read of the bytes that
 *    it should have written, until they are overwritten. The stream goes on.
 *  - It keeps no pointer after it returns, except co_*_from_*.
 *  - An object keeps alive what it needs: handles may be freed in any order, while work runs.
 *  - A handle holds a kind, a generation and an index. 0 is never issued, and freeing it does nothing.
 *  - Size 0 is valid, with or without a null pointer.
 *  - A zeroed struct means the defaults. Fields named reserved must be zero.
 *  - After fork, the child gets CO_ERR_FORKED for inherited handles (freeing one does nothing) and
 *    for drivers that the parent had started. Everything else works there. Pinned CUDA memory is
 *    shared with the parent.
 */
