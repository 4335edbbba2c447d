/* Wheels that are written in Rust get random bytes from bcryptprimitives.dll, which Wine 8 lacks. */
__declspec(dllimport) unsigned char SystemFunction036(void *bytes, unsigned long count);

__declspec(dllexport) int ProcessPrng(void *bytes, unsigned long long count) {
    return SystemFunction036(bytes, (unsigned long)count);
}
