
1
aConst*
dtype0*
valueB:¬
1
bConst*
dtype0*
valueB:¬

sumAddV2ab*
T0"ª