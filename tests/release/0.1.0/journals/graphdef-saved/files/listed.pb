
1
aConst*
dtype0*
valueB:¬"ª