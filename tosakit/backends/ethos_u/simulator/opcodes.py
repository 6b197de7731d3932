"""The names of the commands, as in Arm's interface headers but without `NPU_OP_` or `NPU_SET_`.

A command's code is its low 16 bits. Codes with the `LONG` bit are followed by a 32-bit payload.
"""

LONG = 0x4000


def numbered(first: int, names: str, prefix: str = "") -> dict[int, str]:
    """Gives the names consecutive codes. A dash stands for a code that is not used."""
    return {code: prefix + name for code, name in enumerate(names.split(), first) if name != "-"}


OPERATIONS = {
    **numbered(0, "STOP IRQ CONV DEPTHWISE - POOL ELEMENTWISE RESIZE"),
    **numbered(16, "DMA_START DMA_WAIT KERNEL_WAIT PMU_MASK"),
    LONG + 256: "BRANCH",
}

_TILES = "WIDTH0_M1 HEIGHT0_M1 HEIGHT1_M1"
_ADDRESSES = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
_SHARED_REGISTERS = {
    **numbered(256, "PAD_TOP PAD_LEFT PAD_RIGHT PAD_BOTTOM DEPTH_M1 PRECISION - UPSCALE", "IFM_"),
    **numbered(265, f"ZERO_POINT {_TILES} - - REGION", "IFM_"),
    **numbered(273, "WIDTH_M1 HEIGHT_M1 DEPTH_M1 PRECISION", "OFM_"),
    **numbered(277, "BLK_WIDTH_M1 BLK_HEIGHT_M1 BLK_DEPTH_M1", "OFM_"),
    **numbered(280, f"ZERO_POINT - {_TILES} - - REGION", "OFM_"),
    **numbered(288, "WIDTH_M1 HEIGHT_M1 STRIDE", "KERNEL_"),
    **numbered(292, "ACC_FORMAT ACTIVATION ACTIVATION_MIN ACTIVATION_MAX"),
    **numbered(296, "WEIGHT_REGION SCALE_REGION"),
    303: "BLOCKDEP",
    **numbered(304, "SRC_REGION DST_REGION SIZE0 SIZE1", "DMA_"),
    **numbered(384, f"BROADCAST - - - - PRECISION - - - ZERO_POINT {_TILES} - - REGION", "IFM2_"),
    **numbered(LONG + 0, _ADDRESSES, "IFM_"),
    **numbered(LONG + 16, _ADDRESSES, "OFM_"),
    **numbered(LONG + 32, "WEIGHT0_BASE WEIGHT0_LENGTH SCALE0_BASE SCALE0_LENGTH OFM_SCALE"),
    **numbered(LONG + 48, "SRC DST LEN", "DMA_"),
    **numbered(LONG + 128, _ADDRESSES, "IFM2_"),
    **numbered(LONG + 144, "WEIGHT1_BASE WEIGHT1_LENGTH"),
}

U55_REGISTERS = {
    **_SHARED_REGISTERS,
    269: "IFM_IB_END",
    291: "PARALLEL_MODE",
    301: "AB_START",
    385: "IFM2_SCALAR",
    397: "IFM2_IB_START",
    **numbered(LONG + 37, "OPA_SCALE OPB_SCALE"),
    **numbered(LONG + 51, "DMA_SKIP0 DMA_SKIP1"),
    **numbered(LONG + 146, "SCALE1_BASE SCALE1_LENGTH"),
}

U85_REGISTERS = {
    **_SHARED_REGISTERS,
    264: "IFM_BROADCAST",
    **numbered(298, "X_SCALE_N_M1 Y_SCALE_N_M1 X_OFFSET Y_OFFSET", "RESIZE_"),
    302: "WEIGHT_FORMAT",
    308: "DMA_IDX_REGION",
    **numbered(LONG + 37, "IFM_SCALE IFM2_SCALE OP_SCALAR"),
    **numbered(LONG + 51, "SRC_STRIDE0 SRC_STRIDE1 DST_STRIDE0 DST_STRIDE1", "DMA_"),
    **numbered(LONG + 55, "IDX IDX_MAX IDX_SKIP1", "DMA_"),
    **numbered(LONG + 146, "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH"),
    **numbered(LONG + 150, "RESIZE_X_STEP RESIZE_Y_STEP"),
}
